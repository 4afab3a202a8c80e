"""A run ends when its code does, and its result is the model as the lead's code leaves it."""

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.scripts import write_script

SCRIPT = """
import os

def export(model, folder):
    torch.save(model.state_dict(), folder / "exported.pt")

keep = {{"optimizer": optimizer}}
run = rainband.prepare(model, data, data, keep=keep, batch_size=8, export=export)
steps = {steps}
for step in {loop}:
    for inputs, labels in step:
        step.backward(F.cross_entropy(model(inputs), labels))
    optimizer.step()
    print("took", step.index)
    if {leaves}:
        break
{after}
"""
HALVE = """
if run.is_lead:
    torch.save(model.state_dict(), run.files / "trained.pt")
    model.weight.data /= 2
"""
FAIL_ONCE = f"""{HALVE}
    if not os.path.exists(run.params["sign"]):
        os.mkdir(run.params["sign"])
        raise OSError("the disk was full")
"""
MODES = ["synchronous", {"type": "averaging", "sync_freq": 2}]


@pytest.fixture
def submit(client, tmp_path):
    def submit(after, leaves=False, is_held=False, **keys):
        steps, loop = ("run.steps()", "steps") if is_held else (None, "run.steps()")
        code = SCRIPT.format(after=after, leaves=leaves, steps=steps, loop=loop)
        keys |= {"params": {"sign": str(tmp_path / "sign")}, "min_workers": keys.get("workers", 1)}
        return client.submit(write_script(tmp_path, code), script=True, **keys)

    return submit


def loss_of(weights):
    """On the data of `write_script`."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model, inputs = nn.Linear(4, 2), torch.randn(64, 4)
    model.load_state_dict(weights)
    return F.cross_entropy(model(inputs), (inputs[:, 0] > 0).long()).item()


def assert_halved(run, out):
    """In the result, in its score and in what `export` wrote. Gives the weights before that."""
    result = safetensors.torch.load_file(run.export(out))
    trained = dict(torch.load(out / "files/trained.pt"))
    for weights in (result, dict(torch.load(out / "files/exported.pt"))):
        torch.testing.assert_close(weights, trained | {"weight": trained["weight"] / 2})
    assert run.info().eval["loss"] == pytest.approx(loss_of(result), abs=1e-6)
    return trained


def steps_taken(run):
    return [event.text for event in run.logs() if event.text.startswith("took")]


def test_the_leads_model_is_the_result_and_a_longer_run_goes_on_without_the_change(
    submit, tmp_path
):
    run = submit(HALVE, workers=2)
    assert run.wait(timeout=60).state == "completed"
    assert_halved(run, tmp_path / "short")
    run.resume(epochs=2)
    assert run.wait(timeout=60).state == "completed"
    whole = submit("", workers=2, epochs=2)
    whole.wait(timeout=60)
    torch.testing.assert_close(assert_halved(run, tmp_path / "long"), whole.state_dict())


@pytest.mark.parametrize("mode", MODES, ids=["on workers", "replica"])
@pytest.mark.parametrize(
    ("leaves", "state"),
    [(False, "completed"), pytest.param("step.index >= 3", "stopped", marks=pytest.mark.long)],
)
def test_an_error_after_the_loop_fails_the_run_and_a_resume_trains_nothing(
    submit, tmp_path, mode, leaves, state
):
    run = submit(FAIL_ONCE, leaves, mode=mode, checkpoint={"resumable": False})
    failed = run.wait(timeout=60)
    assert (failed.state, failed.steps) == ("failed", 4 if leaves else 8)
    assert failed.failure.after_training
    assert 'raise OSError("the disk was full")' in failed.failure.traceback
    saved = run.state_dict()
    run.resume()
    assert run.wait(timeout=60).state == state
    torch.testing.assert_close(assert_halved(run, tmp_path / "out"), saved)
    assert len(steps_taken(run)) == failed.steps


@pytest.mark.long
@pytest.mark.parametrize("mode", ["synchronous", "elastic", "diloco"])
@pytest.mark.parametrize(("workers", "is_held"), [(2, False), (1, True)])
def test_a_change_after_a_break_is_the_result(submit, tmp_path, mode, workers, is_held):
    run = submit(HALVE, "step.index >= 5", is_held, mode=mode, workers=workers, epochs=9)
    assert run.wait(timeout=60).state == "stopped"
    assert_halved(run, tmp_path / "out")


def test_another_worker_may_fail_for_lack_of_the_leads_files(submit, tmp_path):
    run = submit(f"{HALVE}torch.load(run.files / 'trained.pt')", workers=2)
    assert run.wait(timeout=60).state == "completed"
    assert_halved(run, tmp_path / "out")


@pytest.mark.long
@pytest.mark.parametrize("leaves", [False, "step.index >= 1"])
def test_a_dead_leads_successor_gives_the_result(submit, tmp_path, leaves):
    after = FAIL_ONCE.replace('raise OSError("the disk was full")', "os.kill(os.getpid(), 9)")
    run = submit(after, leaves, workers=1 if leaves else 2)
    assert run.wait(timeout=60).state == ("stopped" if leaves else "completed")
    assert (tmp_path / "sign").exists()
    assert_halved(run, tmp_path / "out")


@pytest.mark.long
def test_a_model_of_another_type_is_the_result_and_one_of_another_shape_is_a_file(submit, tmp_path):
    half, cut = submit("model.half()"), submit("model.bias = None")
    assert {run.wait(timeout=60).state for run in (half, cut)} == {"completed"}
    trained = safetensors.torch.load_file(cut.export(tmp_path / "out"))
    left = dict(torch.load(tmp_path / "out/files/final_state_dict.pt"))
    torch.testing.assert_close(left, {"weight": trained["weight"]})
    torch.testing.assert_close(half.state_dict(), {k: v.half() for k, v in trained.items()})
    assert half.info().eval["loss"] == pytest.approx(loss_of(half.state_dict()), abs=1e-6)


@pytest.mark.long
def test_an_export_that_raises_fails_the_run(submit):
    run = submit("model.weight.data /= 2\ntorch.save = None")
    failure = run.wait(timeout=60).failure
    assert failure.after_training
    assert "in export" in failure.traceback


COMPILED = """
model = torch.compile(nn.Sequential(torch.compile(model, backend="eager")), backend="eager")
run = rainband.prepare(model, data, keep={"optimizer": optimizer})
torch.compiler.set_stance("force_eager")
for step in run.steps():
    for inputs, labels in step:
        step.backward(0 * model(inputs).mean())
    optimizer.step()
"""


def test_a_compiled_model_takes_and_gives_plain_names(train, tmp_path):
    start = nn.Sequential(nn.Linear(4, 2)).state_dict()
    torch.save({"_orig_mod." + name: value for name, value in start.items()}, tmp_path / "start.pt")
    run = train(None, script=write_script(tmp_path, COMPILED), weights=tmp_path / "start.pt")
    torch.testing.assert_close(run.state_dict(), dict(start))


IN_A_PROJECT = """
from pathlib import Path

Path("data").mkdir()
for number in range(101):
    Path(f"data/{number}").touch()
Path("out").mkdir()
Path("out/settings.txt").write_text("early")
run = rainband.prepare(model, data, keep={"optimizer": optimizer}, batch_size=32)
for step in run.steps():
    for inputs, labels in step:
        step.backward(F.cross_entropy(model(inputs), labels))
    optimizer.step()
    with open("log.txt", "a") as log:
        print(step.index, file=log)
Path("__pycache__").mkdir(exist_ok=True)
Path("__pycache__/fit.pyc").touch()
(run.files / "log.txt").write_text("apart")
"""


def test_what_the_lead_writes_in_a_project_comes_back_and_outlives_a_resume(train, tmp_path):
    (root := tmp_path / "root").mkdir()
    (root / "log.txt").write_text("steps\n")
    run = train(None, script=write_script(root, IN_A_PROJECT), project=str(root))
    run.resume(epochs=2)
    assert run.wait(timeout=60).state == "completed"
    run.save_files(tmp_path)
    files = tmp_path / "files"
    found = {str(p.relative_to(files)): p.read_text() for p in files.rglob("*") if p.is_file()}
    assert found == {
        "log.txt": "apart",
        "project/log.txt": "steps\n0\n1\n2\n3\n",
        "project/out/settings.txt": "early",
    }


LEAD_DIES = """
import os

run = rainband.prepare(model, data, keep={"optimizer": optimizer}, batch_size=4)
for step in run.steps():
    for inputs, labels in step:
        step.backward(F.cross_entropy(model(inputs), labels))
    optimizer.step()
    if run.is_lead and step.index == 1:
        torch.save(model.state_dict(), "best.pt")
if run.is_lead and not os.path.exists(run.params["sign"]):
    os.mkdir(run.params["sign"])
    os.kill(os.getpid(), 9)
model.load_state_dict(torch.load("best.pt"))
"""


@pytest.mark.long
def test_a_new_lead_finds_the_last_ones_files_in_its_project(train, tmp_path):
    (root := tmp_path / "root").mkdir()
    keys = {"project": str(root), "params": {"sign": str(tmp_path / "sign")}, "workers": 2}
    run = train(None, script=write_script(root, LEAD_DIES), **keys)
    result = safetensors.torch.load_file(run.export(tmp_path / "out"))
    assert (tmp_path / "sign").exists()
    torch.testing.assert_close(result, dict(torch.load(tmp_path / "out/files/project/best.pt")))


@pytest.mark.long
def test_a_break_on_the_lead_alone_ends_every_workers_training(submit, tmp_path):
    run = submit(HALVE, "step.index >= 2 and run.is_lead", workers=2, epochs=9)
    assert run.wait(timeout=60).state == "stopped"
    assert 3 <= run.info().steps < run.info().total_steps  # the other does not wait for the lead
    assert_halved(run, tmp_path / "out")
