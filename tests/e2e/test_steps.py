"""`run.steps()` and `run.keep`: a loop with its own optimizer equals the same loop run plainly."""

import pytest
import torch

import rainband
from tests.support.commands import write_model
from tests.support.plain_run import train_plainly
from tests.support.reference import BATCH_SIZE, MODELS, TOLERANCE

SAMPLES = 20 * 3 * BATCH_SIZE


@pytest.mark.parametrize("recipe", ["muon", "adafactor", "own class", "by hand", "average", "gan"])
def test_it_equals_the_plain_loop(train, recipe):
    params = {"recipe": recipe, "samples": SAMPLES}
    keys = {"workers": 3, "shards": 2, "batch_size": BATCH_SIZE, "shuffle": False}
    run = train(MODELS / "recipes.py", params=params, **keys)
    expected = train_plainly("recipes.py", params)
    torch.testing.assert_close(run.state_dict(), expected, rtol=0, atol=TOLERANCE)
    assert (run.info().steps, run.info().spec["mode"]["optimizer_on"]) == (20, "workers")
    rates = {point.values["lr"] for point in run.metrics()}
    assert recipe != "average" or sorted(rates) == pytest.approx([0.001, 0.01, 0.1])
    assert "because the model file has a train_loop" in next(run.logs()).text


@pytest.fixture
def finish(client, tmp_path):
    def finish(code, **keys):
        keys = {"batch_size": 8, "shards": 2, "solver": {"type": "sgd", "lr": 0.1}} | keys
        run = client.submit(rainband.RunSpec(model=write_model(tmp_path, code), **keys))
        return run, run.wait(timeout=60)

    return finish


LOOP = """
def train_loop(run):
    for step in run.steps():
        for inputs, labels in step:
            loss = nn.functional.cross_entropy(run.model(inputs), labels)
            step.backward(loss * (float("nan") if step.index == run.params.get("spoil") else 1))
        run.log(loss=step.loss, graded=run.model.weight.grad is not None, epoch=step.epoch)
        run.optimizer.step()
        if step.index == run.params.get("leave_at"):
            break
"""


def test_the_specs_solver_schedule_clipping_and_micro_batches_apply(finish):
    solver = {"type": "sgd", "lr": 0.1, "lr_policy": "cosine", "warmup_steps": 2, "clip_norm": 0.3}
    keys = {"solver": solver, "workers": 2, "epochs": 2, "micro_batch_size": 3}
    (run, result), (on_servers, _) = finish(LOOP, **keys), finish("", **keys)
    assert result.state == "completed", result.failure
    torch.testing.assert_close(run.state_dict(), on_servers.state_dict())
    losses = {p.step: p.values["loss"] for p in on_servers.metrics() if p.kind == "train"}
    logged = {p.step: p.values for p in run.metrics() if p.kind == "log"}
    assert {step: values["loss"] for step, values in logged.items()} == pytest.approx(losses)
    assert [values["epoch"] for values in logged.values()] == [0] * 4 + [1] * 4


def test_a_step_that_is_not_finite_leaves_every_gradient_none(finish):
    run, result = finish(LOOP, params={"spoil": 1}, workers=2)
    assert (result.state, result.skipped) == ("completed", 2)
    assert [p.values["graded"] for p in run.metrics() if p.kind == "log"] == [1, 0, 1, 1]


@pytest.mark.parametrize("workers", [1, 3])
def test_leaving_the_loop_stops_the_run_after_that_step(finish, workers):
    keys = {"workers": workers, "min_workers": workers, "epochs": 3}
    run, result = finish(LOOP, params={"leave_at": 4}, **keys)
    whole, expected = finish(LOOP, max_steps=5, **keys)
    assert (result.state, result.steps) == ("stopped", 5)
    torch.testing.assert_close(run.state_dict(), whole.state_dict())
    assert result.eval == pytest.approx(expected.eval)


@pytest.mark.parametrize(
    ("body", "keys", "message"),
    [
        ("for step in run.steps(): pass", {}, "before the batches of step 0 had ended"),
        ("[list(step) for step in run.steps()]", {}, "step.backward(loss) must be called once"),
        ("run.keep(count=3)", {}, "run.keep cannot keep count, which is a int"),
        ("run.keep(own={'x': [object()]})", {}, "own['x'][0] is a object, which cannot be stored"),
        (
            "run.keep(extra=torch.optim.SGD([nn.Parameter(torch.ones(1))]))",
            {"solver": {}},
            "extra has a parameter that the run does not train",
        ),
        (
            "run.keep(**{'own': torch.optim.SGD(run.model.parameters())})",
            {"solver": {"lr": 0.5}},
            "solver.lr would have no effect, because the loop keeps its own optimizer as own",
        ),
        ("list(run.steps())", {"mode": "downpour"}, "run.steps() needs mode synchronous with"),
    ],
)
def test_a_misuse_is_named(finish, body, keys, message):
    _, result = finish(f"def train_loop(run):\n    {body}", **keys)
    assert result.state == "failed"
    assert message in result.failure.message
