"""`train_loop`, hooks, `run.log` and early stopping."""

import json
import runpy

import pytest
import torch

import rainband
from tests.support.commands import write_model

DILOCO = pytest.param({"type": "diloco", "sync_freq": 6, "fragments": 2, "delay": 1}, id="diloco")
ON_SERVERS = {"type": "synchronous", "optimizer_on": "servers"}
MODES = [pytest.param(ON_SERVERS, id="servers"), "downpour", "elastic", "averaging", DILOCO]
SPEC = {"batch_size": 8, "epochs": 2, "shards": 2, "solver": {"type": "sgd", "lr": 0.1}}
LOOP = """
import json, os
def train_loop(run):
    for inputs, labels in run.batches():
        loss = nn.functional.cross_entropy(run.model(inputs), labels)
        loss.backward()
        run.step(loss)
        run.log(index=run.step_index, epoch=run.epoch, of=run.total_steps, loss=loss)
        if run.step_index >= run.params.get("leave_at", 99):
            break
    with open(f"{run.params['folder']}/{os.getpid()}.json", "w") as file:
        json.dump(run.model.weight.tolist(), file)
"""


@pytest.fixture
def finish(client, tmp_path):
    def finish(changes, params=None, **keys):
        params = {"folder": str(tmp_path)} | (params or {})
        spec = rainband.RunSpec(model=write_model(tmp_path, changes), params=params, **SPEC | keys)
        run = client.submit(spec)
        return run, run.wait(timeout=60)

    return finish


def points(run, kind):
    return {point.step: point.values for point in run.metrics() if point.kind == kind}


@pytest.mark.parametrize("mode", MODES)
def test_an_own_loop_trains_what_the_built_in_one_does(finish, mode):
    (run, result), (built_in, _) = finish(LOOP, mode=mode), finish("", mode=mode)
    assert result.state == "completed", result.failure
    torch.testing.assert_close(run.state_dict(), built_in.state_dict(), rtol=0, atol=0)
    losses = points(built_in, "train")
    assert points(run, "log") == {
        step + 1: {"index": step, "epoch": step // 8, "of": 16, "loss": losses[step + 1]["loss"]}
        for step in range(16)
    }


@pytest.mark.parametrize("mode", MODES)
def test_the_code_after_the_loop_runs_on_the_result(finish, tmp_path, mode):
    run, result = finish(LOOP, mode=mode, workers=3, min_workers=3)
    assert (result.state, result.samples) == ("completed", 128)
    seen = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
    assert seen
    assert all(weights == run.state_dict()["weight"].tolist() for weights in seen)


@pytest.mark.parametrize("mode", MODES)
def test_leaving_the_loop_stops_the_run_with_what_it_has(finish, mode):
    run, result = finish(LOOP, {"leave_at": 7}, mode=mode)
    assert (result.state, result.steps) == ("stopped", 8)
    whole, expected = finish("", mode=mode, max_steps=8)
    torch.testing.assert_close(run.state_dict(), whole.state_dict())
    assert result.eval == pytest.approx(expected.eval)


def test_an_own_loop_resumes_after_its_trainer_dies(finish, tmp_path):
    crash = """
loop = train_loop
def train_loop(run):
    step = run.step
    def crashing(loss):
        if run.step_index == 5 and not os.path.exists(marker := run.params["folder"] + "/died"):
            os.mkdir(marker)
            os._exit(1)
        step(loss)
    run.step = crashing
    loop(run)
"""
    run, _ = finish(LOOP + crash, mode=ON_SERVERS)
    assert (tmp_path / "died").exists()
    torch.testing.assert_close(run.state_dict(), finish("")[0].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("for batch in run.batches(): pass", "once for each batch"),
        ("for batch in run.batches(): run.step(0.0); run.step(0.0)", "once for each batch"),
        ("for batch in run.batches(): run.log(name='text')", "name must be one number"),
    ],
)
def test_a_misuse_is_named(finish, body, complaint):
    _, result = finish(f"def train_loop(run):\n    {body}", mode=ON_SERVERS)
    assert complaint in result.failure.message


HOOKS = """
import rainband
class Spy(rainband.Hook):
    def before_batch(self, batch, model):
        return batch[0], 1 - batch[1]
    def after_batch(self, batch, model):
        model.bias.grad.zero_()
        self.run.log(flipped=((batch[0][:, 0] > 0) != batch[1]).float().mean())
    def after_exchange(self, model):
        self.run.log(exchanged=1)
    def after_eval(self, metrics, step):
        print("evaluated", step, metrics["loss"])
def build_hooks():
    return [Spy()]
"""


@pytest.mark.parametrize(("mode", "period"), [(ON_SERVERS, 1), ("averaging", 5), ("elastic", 8)])
def test_hooks_see_and_change_batches_gradients_exchanges_and_evaluations(
    finish, tmp_path, mode, period
):
    run, result = finish(HOOKS, mode=mode, eval={"interval": 8})
    assert result.eval["accuracy"] < 0.5  # it has learnt the flipped labels
    torch.manual_seed(0)
    start = runpy.run_path(str(tmp_path / "model.py"))["build_model"]()
    assert torch.equal(run.state_dict()["bias"], start.bias)
    logged = points(run, "log")
    assert [values["flipped"] for values in logged.values()] == [1] * 16
    exchanges = [step for step, values in logged.items() if "exchanged" in values]
    assert exchanges == sorted({*range(period, 17, period), 16})
    step, values = next(iter(points(run, "eval").items()))
    assert f"evaluated {step} {values['loss']}" in [event.text for event in run.watch()]


# The weight climbs by one each step, and the held-out loss is its distance from 7.
CLIMB = """
def build_model():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model
def compute_loss(model, batch):
    return -model.weight.sum() if model.training else (model.weight.sum() - 7).abs()
def compute_metrics(model, batch):
    return {"height": model.weight.sum()}
"""


@pytest.mark.parametrize("mode", ["synchronous", "downpour", {"type": "averaging", "sync_freq": 1}])
@pytest.mark.parametrize(
    ("stopping", "steps", "best"),
    [({"patience": 2}, 12, 6), ({"patience": 9}, 16, 6), ({"metric": "height"}, 16, 16)],
    ids=["stops", "runs out", "still improving"],
)
def test_early_stopping_keeps_the_best_weights(finish, mode, stopping, steps, best):
    keys = {"solver": {"type": "sgd", "lr": 1}, "eval": {"interval": 3}, "mode": mode}
    run, result = finish(CLIMB, early_stopping=stopping, **keys)
    assert (result.state, result.steps, result.best_step) == ("completed", steps, best)
    assert run.state_dict()["weight"].item() == result.eval["height"] == best
    curve = {point.step: point.values["height"] for point in run.metrics() if point.kind == "eval"}
    assert curve == {step: step for step in (*range(3, steps, 3), steps)}
    final = [event for event in run.logs() if event.kind == "eval"][-1]
    assert (final.step, final.values) == (best, result.eval)
    said = "\n".join(event.text for event in run.logs())
    assert ("ended the run: loss has not improved in 2 evaluations" in said) == (steps < 16)
    assert f"the result is the weights of step {best}," in said


def test_the_best_weights_survive_a_pause(client, tmp_path):
    gate = f"""
import os, time
GATE = {str(tmp_path / "open")!r}
loss = compute_loss
def compute_loss(model, batch):
    while model.training and model.weight.item() == 10 and not os.path.exists(GATE):
        time.sleep(0.01)
    return loss(model, batch)
"""
    keys = {
        "solver": {"type": "sgd", "lr": 1},
        "eval": {"interval": 3},
        "early_stopping": {"patience": 2},
    }
    run = client.submit(rainband.RunSpec(model=write_model(tmp_path, CLIMB + gate), **SPEC | keys))
    next(event for event in run.watch() if event.run and event.run.steps == 10)
    run.pause()
    assert run.wait(timeout=60).state == "paused"
    (tmp_path / "open").touch()
    run.resume()
    assert (run.wait(timeout=60).steps, run.state_dict()["weight"].item()) == (12, 6)


def test_early_stopping_on_an_unknown_metric_lists_those_there_are(finish):
    _, result = finish("", early_stopping={"metric": "f1"}, eval={"interval": 2})
    assert result.failure.message == "early_stopping.metric is 'f1'; the metrics are accuracy, loss"
