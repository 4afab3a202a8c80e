"""A script that calls `rainband.prepare`, on a cluster."""

import pytest
import safetensors.torch
import torch

import rainband
from tests.support.commands import write_model
from tests.support.reference import MODELS, TOLERANCE
from tests.support.scripts import DRAWING, scripted_plainly, write_script
from tests.support.waiting import wait_for

SAMPLES = 144


@pytest.fixture
def scripted(train):
    def scripted(**keys):
        args = ["--samples", SAMPLES, "--rate", "{params.rate}"]
        return train(None, script=MODELS / "scripted.py", args=args, params={"rate": 0.02}, **keys)

    return scripted


def assert_equal(weights, expected):
    torch.testing.assert_close(dict(weights), dict(expected), rtol=0, atol=TOLERANCE)


def test_it_equals_the_plain_loop_and_its_leads_files_come_back(scripted, tmp_path):
    run = scripted(workers=3, shards=2)
    expected = scripted_plainly(SAMPLES, workers=3, rate=0.02)
    assert_equal(safetensors.torch.load_file(run.export(tmp_path)), expected)
    assert_equal(torch.load(tmp_path / "files/last.pt"), expected)
    assert (tmp_path / "files/steps.txt").read_text().split() == [str(n) for n in range(12)]
    assert [e.text for e in run.logs() if e.kind == "output"] == [f"{run.name} has the id {run.id}"]
    info = run.info()
    assert (info.spec["batch_size"], info.spec["shuffle"]) == (4, False)
    assert info.eval.keys() == {"loss", "accuracy"}


@pytest.mark.parametrize(("workers", "batches"), [(2, 3), (3, 1)])
def test_batches_per_step_fixes_the_result_on_any_workers(scripted, workers, batches):
    run = scripted(workers=workers, batches_per_step=batches)
    assert_equal(run.state_dict(), scripted_plainly(SAMPLES, workers=batches, rate=0.02))


def test_a_script_draws_the_same_batches_on_any_workers(train, tmp_path):
    script = write_script(tmp_path, DRAWING)
    alone, shared = (train(None, script=script, max_steps=6, workers=n) for n in (1, 2))
    assert_equal(shared.state_dict(), alone.state_dict())
    assert (shared.info().steps, shared.info().samples) == (6, 0)


def test_the_spec_overrides_its_keywords_even_with_a_default_value(scripted):
    assert scripted(batch_size=64).info().steps == 3


def test_one_replica_that_is_averaged_equals_the_plain_loop(scripted):
    run = scripted(mode="averaging")
    assert_equal(run.state_dict(), scripted_plainly(SAMPLES, workers=1, rate=0.02))


@pytest.mark.parametrize("mode", ["elastic", "averaging", "diloco"])
def test_each_replicas_scheduler_follows_the_runs_step(scripted, mode):
    run = scripted(mode=mode, workers=3)
    rates = {point.step: point.values["rate"] for point in run.metrics() if point.kind == "log"}
    assert rates == pytest.approx({step + 1: 0.02 * 0.9**step for step in range(12)})
    assert run.state_dict().keys() == scripted_plainly(4, 1).keys()
    assert run.info().samples == SAMPLES


PREPARE = 'run = rainband.prepare(model, data, keep={"optimizer": optimizer, **more})\n'
LOOP = """
for step in run.steps():
    for inputs, labels in step:
        step.backward(F.cross_entropy(model(inputs), labels))
    optimizer.step()
"""
PARSER = """
parser = argparse.ArgumentParser()
parser.add_argument("--rate", required=True)
parser.parse_args()
"""
TYPED = """
@typer.run
def main(rate: float): ...
"""


@pytest.mark.parametrize(
    ("code", "mode", "message"),
    [
        ("unused = rainband.prepare", "synchronous", "fit.py ended without calling rainband.prep"),
        (
            f"import argparse\n{PARSER}\nrainband.prepare",
            "synchronous",
            "fit.py refused its arguments: the following arguments are required: --rate",
        ),
        (
            f"import typer\n{TYPED}\nrainband.prepare",
            "synchronous",
            "fit.py refused its arguments: Missing argument",
        ),
        (f"more = {{}}\n{PREPARE}{LOOP}", {"sync_freq": 0}, "a script steps its own optimizer"),
        (
            f"more = {{'decay': torch.optim.lr_scheduler.StepLR(optimizer, 1)}}\n{PREPARE}{LOOP}",
            "elastic",
            "the loop must step decay once at every step",
        ),
    ],
)
def test_a_misuse_fails_the_run_with_one_message(client, tmp_path, code, mode, message):
    run = client.submit(rainband.RunSpec(script=write_script(tmp_path, code), mode=mode))
    result = run.wait(timeout=60)
    assert (result.state, result.failure.traceback) == ("failed", "")
    assert message in result.failure.message


EXPORT = """
import safetensors.torch

def export(model, folder):
    print("exporting")
    safetensors.torch.save_model(model, folder / "own.safetensors")
"""


@pytest.mark.parametrize("mode", [{"optimizer_on": "servers"}, {"type": "elastic"}])
def test_export_is_called_once_on_the_final_weights(train, tmp_path, mode):
    run = train(write_model(tmp_path, EXPORT), workers=3, batch_size=4, mode=mode)
    result = safetensors.torch.load_file(run.export(tmp_path / "out"))
    own = safetensors.torch.load_file(tmp_path / "out/files/own.safetensors")
    torch.testing.assert_close(own, result, rtol=0, atol=0)
    assert [event.text for event in run.logs() if event.kind == "output"] == ["exporting"]


HELD_EXPORT = """
import time
from pathlib import Path

def export(model, folder, params):
    if not (sign := Path(params["sign"])).exists():
        sign.touch()
        time.sleep(100)
    (folder / "done").touch()
"""


@pytest.mark.long
@pytest.mark.parametrize("side", ["servers", "workers"])
def test_a_run_that_is_paused_in_its_export_is_not_complete_without_it(client, tmp_path, side):
    sign = tmp_path / "exporting"
    keys = {"params": {"sign": str(sign)}, "mode": {"optimizer_on": side}}
    run = client.submit(write_model(tmp_path, HELD_EXPORT), **keys)
    wait_for(sign.exists)
    run.pause()
    assert run.wait(timeout=60).state == "paused"
    run.resume()
    assert run.wait(timeout=60).state == "completed"
    assert run.export(tmp_path / "out").with_name("files").joinpath("done").exists()


ENDING = """
import os

# Each worker's code gives another seed, and the first one's is the run's.
torch.manual_seed(os.getpid())
run = rainband.prepare(model, data, keep={"optimizer": optimizer}, batch_size=4, epochs=9)
for step in run.steps():
    for inputs, labels in step:
        step.backward(F.cross_entropy(model(inputs), labels))
    optimizer.step()
    if step.index >= 5:
        run.stop()
if run.is_lead:
    torch.save(model.state_dict(), run.files / "last.pt")
    print("never closed", file=(log := open(run.files / "log.txt", "w")))
raise SystemExit(0)
"""


@pytest.mark.parametrize("mode", ["synchronous", "elastic"])
def test_a_script_that_stops_its_run_has_the_result(client, tmp_path, mode):
    script = write_script(tmp_path, ENDING)
    run = client.submit(script, script=True, mode=mode, workers=2, min_workers=2)
    result = run.wait(timeout=60)
    assert result.state == "stopped"
    assert result.steps == 6 or mode == "elastic"
    weights = safetensors.torch.load_file(run.export(tmp_path / "out"))
    assert_equal(torch.load(tmp_path / "out/files/last.pt"), weights)
    assert (tmp_path / "out/files/log.txt").read_text() == "never closed\n"
    assert any(event.kind == "worker_left" and event.text == "left" for event in run.watch())


def test_a_bare_exit_is_put_in_words(client, tmp_path):
    script = write_script(tmp_path, "rainband.prepare\nraise SystemExit(3)")
    failure = client.submit(script, script=True).wait(timeout=60).failure
    assert failure.message == "the code exited with status 3; what it printed is in the run's log"


COUNTING = """
import time

run = rainband.prepare(model, data, keep={"optimizer": optimizer}, batch_size=4, epochs=10**6)
for step in run.steps():
    for inputs, labels in step:
        time.sleep(0.01)
        step.backward(F.cross_entropy(model(inputs), labels))
    optimizer.step()
    print(f"took {step.index} {step.loss}", flush=True)
    if STOPS:
        run.stop()
if run.is_lead:
    (run.files / "end.txt").write_text(str(step.index))
"""


@pytest.mark.parametrize(
    ("workers", "stops"), [(1, "False"), (2, "False"), (2, "step.index >= 5 and not run.is_lead")]
)
def test_a_stop_leaves_no_loop_with_part_of_a_step(client, tmp_path, workers, stops):
    script = write_script(tmp_path, COUNTING.replace("STOPS", stops))
    run = client.submit(script, script=True, workers=workers, min_workers=workers)
    if stops == "False":
        wait_for(lambda: run.info().steps > 3)
        run.stop()
    result = run.wait(timeout=60)
    assert (result.state, result.failure) == ("stopped", None)
    run.save_files(tmp_path)
    assert int((tmp_path / "files/end.txt").read_text()) == result.steps - 1
    taken = [event.text.split()[1:] for event in run.logs() if event.text.startswith("took")]
    assert {int(index) for index, _ in taken} == set(range(result.steps))
    assert "nan" not in [loss for _, loss in taken]
