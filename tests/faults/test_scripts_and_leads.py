"""Scripts keep their promises while workers, their lead among them, and servers are killed."""

import runpy
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

from tests.chaos.rig import MODELS, Trial, frozen
from tests.support.commands import write_model
from tests.support.pages import ROOT, blocks
from tests.support.reference import TOLERANCE
from tests.support.scripts import as_a_trainer, scripted_plainly, write_script
from tests.support.waiting import wait_for

pytestmark = pytest.mark.long

SCRIPTS = ROOT / "examples/scripts"
GPT = ["--iters", "30", "--eval-every", "10"]


DIE_ONCE = """
import os, sys

def die_once(step):
    run = sys._getframe(2).f_locals["run"]
    if step.index == 40 and run.is_lead and not os.path.exists(run.params["sign"]):
        open(run.params["sign"], "w").close()
        os.kill(os.getpid(), 9)
"""


def scripted(rig, folder, name, batches, args, **spec):
    trial = Trial(rig, folder, name, batches, **spec)
    trial.spec = trial.spec.replace({"model": None, "script": MODELS / name, "args": args})
    return trial


def kill_trainer(trial, worker, trainer):
    with trial.expecting("notice", "the trainer died of signal 9", worker):
        trainer.kill()


@pytest.mark.parametrize(
    ("name", "args", "samples", "files"),
    [
        ("gpt", GPT, 0, ["gpt.pt", "best.pt"]),
        ("gan", ["--points", str(30 * 96)], 30 * 96, ["gan.pt"]),
    ],
)
def test_an_example_matches_its_plain_script(
    rig, tmp_path, monkeypatch, name, args, samples, files
):
    own = [str(SCRIPTS / f"{name}.py"), *args]
    trial = scripted(rig, tmp_path / "run", "gated.py", 90, own, batch_size=32).start()
    trial.samples = samples  # the GPT draws its own
    monkeypatch.chdir(tmp_path)
    with as_a_trainer():
        sys.path.insert(0, str(SCRIPTS))
        sys.argv[1:] = args
        runpy.run_path(str(SCRIPTS / f"{name}_plain.py"), run_name="__main__")

    kill_trainer(trial, *trial.advance(7, trainers=3).popitem())
    trial.advance(16, trainers=2)
    with trial.expecting("notice", "state at step 16"):
        rig.end(trial.run.info().servers[0])
        trial.open_gate()
    trial.finish()

    trial.run.export(out := tmp_path / "out")
    plain = torch.load(f"samples/{name}.pt")
    for weights in (trial.run.state_dict(), torch.load(out / f"files/{name}.pt")):
        torch.testing.assert_close(dict(weights), dict(plain), rtol=0, atol=TOLERANCE)
    assert {path.name for path in (out / "files").iterdir()} >= set(files)


def test_an_epoch_loop_matches_its_plain_script_although_its_lead_dies(rig, tmp_path, monkeypatch):
    (project := tmp_path / "project").mkdir()
    dying = "        optimizer.step()\n        die_once(step)\n"
    source = (SCRIPTS / "cnn.py").read_text().replace("        optimizer.step()\n", dying)
    (script := project / "cnn.py").write_text(DIE_ONCE + source)
    keys = {
        "workers": 3,
        "min_workers": 3,
        "project": project,
        "params": {"sign": str(tmp_path / "died")},
    }
    run = rig.client.submit(script, script=True, args=["--epochs=3", "--batch-size=16"], **keys)
    monkeypatch.chdir(tmp_path)
    with as_a_trainer():
        sys.argv[1:] = ["--epochs=3"]
        runpy.run_path(str(SCRIPTS / "cnn_plain.py"), run_name="__main__")

    assert run.wait(timeout=90).state == "completed"
    assert (tmp_path / "died").exists()
    run.save_files(tmp_path / "out")
    plain = dict(torch.load("best.pt"))
    for weights in (run.state_dict(), torch.load("out/files/project/best.pt")):
        torch.testing.assert_close(dict(weights), plain, rtol=0, atol=TOLERANCE)


ON_THE_LEAD = """
import os
import time

run = rainband.prepare(model, data, batch_size=4, epochs=4)
best = 9.0
for epoch in run.epochs():
    for step in epoch:
        for inputs, labels in step:
            time.sleep(0.02)  # so that each worker has a batch
            step.backward(F.cross_entropy(model(inputs), labels))
        optimizer.step()
        if step.index == 20 and run.is_lead and not os.path.exists(run.params["sign"]):
            open(run.params["sign"], "w").close()
            os.kill(os.getpid(), 9)
    if run.is_lead and (score := [3.0, 1.0, 2.0, 4.0][epoch]) < best:
        best = score
        (run.files / "best.txt").write_text(f"epoch {epoch}")
"""


def test_a_best_score_that_only_the_lead_keeps_outlives_it(rig, tmp_path):
    script = write_script(tmp_path, ON_THE_LEAD)
    params = {"sign": str(tmp_path / "died")}
    run = rig.client.submit(script, script=True, params=params, workers=2, min_workers=2)
    assert run.wait(timeout=60).state == "completed"
    run.save_files(tmp_path)
    assert (tmp_path / "died").exists()
    assert (tmp_path / "files/best.txt").read_text() == "epoch 1"


def test_the_leads_log_goes_on_through_its_death_and_the_coordinators(rig, tmp_path):
    trial = scripted(rig, tmp_path / "run", "scripted.py", 90, ["--samples", "360"]).start()
    # Each of the three in turn, so one of them is the lead when it dies.
    for number, worker in enumerate(rig.workers):
        kill_trainer(trial, worker, trial.advance(15 + 15 * number, trainers=3)[worker])
    trial.advance(60, trainers=2)
    with trial.expecting("reconnecting"), rig.down("coordinator"):
        trial.advance(69)
    trial.finish()
    trial.run.export(tmp_path / "out")
    assert (tmp_path / "out/files/steps.txt").read_text().split() == [str(n) for n in range(30)]
    expected = dict(scripted_plainly(360, workers=3))
    torch.testing.assert_close(trial.run.state_dict(), expected, rtol=0, atol=TOLERANCE)


def lead_of(trainers):
    """The one that has written to `run.files`."""
    for trainer in trainers.values():
        locks = [Path(file.path) for file in trainer.parent().parent().open_files()]
        if any(lock.with_name("files").joinpath("steps.txt").exists() for lock in locks):
            return trainer
    raise AssertionError("no trainer has written the log")


@pytest.mark.parametrize("away", ["killed", "frozen"])
def test_the_lead_may_die_while_the_coordinator_is_away(rig, tmp_path, away):
    trial = scripted(rig, tmp_path / "run", "scripted.py", 90, ["--samples", "360"]).start()
    trial.advance(15, trainers=3)
    with rig.down("coordinator") if away == "killed" else frozen([rig.process("coordinator")]):
        lead_of(trial.advance(45, trainers=3)).kill()
        trial.advance(75, trainers=2)
    trial.finish()
    trial.run.export(tmp_path / "out")
    assert {path.name for path in (tmp_path / "out/files").iterdir()} == {"steps.txt", "last.pt"}
    logged = map(int, (tmp_path / "out/files/steps.txt").read_text().split())
    its_last = (15, 16)  # the others may take them before shard 0 hears of the death
    assert [n for n in logged if n not in its_last] == [n for n in range(30) if n not in its_last]


def test_a_replica_that_starts_again_gets_what_the_loop_kept(rig, tmp_path):
    keys = {"workers": 1, "mode": {"type": "averaging", "sync_freq": 2}}
    trial = scripted(rig, tmp_path / "run", "scripted.py", 20, ["--samples", "80"], **keys).start()
    kill_trainer(trial, *trial.advance(11).popitem())
    trial.finish()
    assert [p.values["seen"] for p in trial.run.metrics() if p.kind == "log"] == list(range(20))
    expected = dict(scripted_plainly(80, workers=1))
    torch.testing.assert_close(trial.run.state_dict(), expected, rtol=0, atol=TOLERANCE)


DIES_ONCE = """
import os
import safetensors.torch

def export(model, folder, params):
    if not os.path.exists(params["sign"]):
        open(params["sign"], "w").close()
        os.kill(os.getpid(), 9)
    safetensors.torch.save_model(model, folder / "own.safetensors")
"""


@pytest.mark.parametrize(("side", "workers"), [("workers", 1), ("servers", 1), ("workers", 2)])
def test_an_export_that_dies_is_done_again(rig, tmp_path, side, workers):
    keys = {"mode": {"optimizer_on": side}, "workers": workers, "min_workers": workers}
    model = write_model(tmp_path, DIES_ONCE)
    run = rig.client.submit(model, params={"sign": str(tmp_path / "died")}, batch_size=8, **keys)
    wait_for((tmp_path / "died").exists)
    assert run.wait(timeout=60).state == "completed"
    result = safetensors.torch.load_file(run.export(tmp_path / "out"))
    own = safetensors.torch.load_file(tmp_path / "out/files/own.safetensors")
    torch.testing.assert_close(own, result, rtol=0, atol=0)


SLOW_LEAD = """
import os
import time

run = rainband.prepare(model, data, keep={"optimizer": optimizer}, batch_size=2)
for step in run.steps():
    for inputs, labels in step:
        step.backward(F.cross_entropy(model(inputs), labels))
    optimizer.step()
    if run.is_lead and step.index == 3:
        time.sleep(1)  # in which the other worker could have finished the run
        os.kill(os.getpid(), 9)
    if run.is_lead:
        (run.files / str(step.index)).touch()
"""


@pytest.mark.parametrize("min_workers", [1, 2], ids=["going on", "waiting for its return"])
def test_a_slow_lead_that_dies_costs_at_most_two_steps_files(rig, tmp_path, min_workers):
    script = write_script(tmp_path, SLOW_LEAD)
    run = rig.client.submit(script, script=True, workers=2, min_workers=min_workers)
    assert run.wait(timeout=60).state == "completed"
    run.save_files(tmp_path)
    assert {int(path.name) for path in (tmp_path / "files").iterdir()} | {3, 4} == set(range(16))


LEAVING_LEAD = """
import os
import signal
import time

run = rainband.prepare(model, data, keep={"optimizer": optimizer}, batch_size=2)
try:
    for step in run.steps():
        if run.is_lead and step.index == 3 and not os.path.exists(run.params["sign"]):
            open(run.params["sign"], "w").close()
            os.kill(os.getpid(), signal.SIGTERM)
        for inputs, labels in step:
            step.backward(F.cross_entropy(model(inputs), labels))
        optimizer.step()
        if run.is_lead:
            (run.files / str(step.index)).touch()
except BaseException:
    time.sleep(1)  # in which the other worker could have gone on without a lead
    raise
"""


def test_a_lead_that_is_told_to_leave_costs_no_steps_files(rig, tmp_path):
    script, params = write_script(tmp_path, LEAVING_LEAD), {"sign": str(tmp_path / "left")}
    run = rig.client.submit(script, script=True, workers=2, min_workers=1, params=params)
    assert run.wait(timeout=60).state == "completed"
    assert (tmp_path / "left").exists()
    run.save_files(tmp_path)
    assert {int(path.name) for path in (tmp_path / "files").iterdir()} == set(range(16))


TRACKED = """
keys = {"keep": {"optimizer": optimizer}, "batch_size": 4}
run = rainband.prepare(model, data, **keys)
mlflow.set_tracking_uri(run.params["store"])
for step in run.steps():
    for inputs, labels in step:
        step.backward(F.cross_entropy(model(inputs), labels))
    optimizer.step()
    track(run, step)
    if step.index == 3 and run.is_lead and not os.path.exists(run.params["sign"]):
        open(run.params["sign"], "w").close()
        os.kill(os.getpid(), 9)
"""


@pytest.mark.slow
def test_the_manuals_recipe_gives_one_mlflow_run_through_a_change_of_lead(
    rig, tmp_path, monkeypatch
):
    settings = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    import mlflow

    [recipe] = (code for code in blocks("docs/porting.md", "python") if "mlflow" in code)
    script = write_script(tmp_path, f"import os\nos.environ.update({settings})\n{recipe}{TRACKED}")
    params = {"store": (tmp_path / "mlruns").as_uri(), "sign": str(tmp_path / "died")}
    run = rig.client.submit(script, script=True, params=params, workers=2, min_workers=2)
    assert run.wait(timeout=110).state == "completed"
    assert (tmp_path / "died").exists()
    store = mlflow.MlflowClient(params["store"])
    [tracked] = store.search_runs(["0"])
    assert tracked.info.run_name == run.name
    logged = {point.step for point in store.get_metric_history(tracked.info.run_id, "loss")}
    assert logged >= {0, 1, 2, 3, 5, 6, 7}
