"""Groups whose processes, workers and servers die, on one host."""

import signal
from contextlib import closing

import pytest
import torch

import rainband
from tests.chaos.rig import MODELS, Rig, Trial, is_gone
from tests.support import normed_loop
from tests.support.commands import write_model
from tests.support.idioms import MLP
from tests.support.plain_loop import RATE, PlainRun
from tests.support.waiting import pause_all, wait_for

pytestmark = pytest.mark.long
MISHAP = """
import os, time
def mishap(run, place, step):
    "Once in the run, on a follower."
    if [place, step] == run.params["at"] and not run.is_lead:
        if not os.path.exists(run.params["mark"]):
            os.mkdir(run.params["mark"])
            time.sleep(1e6) if run.params["hangs"] else os.kill(os.getpid(), 9)

def train_loop(run):
    for step in run.steps():
        for batch in step:
            mishap(run, "forward", step.index)
            loss = loss_of(run.model, batch)
            hook = run.model[0].weight.register_hook(lambda _: mishap(run, "backward", step.index))
            step.backward(loss)
            hook.remove()
            mishap(run, "after backward", step.index)
        run.optimizer.step()
        mishap(run, "after the step", step.index)
"""


@pytest.fixture(scope="module")
def four():
    with closing(
        Rig(workers=[f"worker-{n}" for n in range(4)], servers=["server-0", "server-1"])
    ) as rig:
        yield rig


@pytest.fixture
def rig(four):
    four.await_whole()
    yield four
    pause_all(four.client)


def normed(rig, folder, steps, groups):
    keys = {"batch_size": normed_loop.BATCH_SIZE, "solver": normed_loop.SOLVER}
    keys |= {"workers": groups, "processes_per_worker": 2, "checkpoint": {"interval": 1000}}
    return Trial(rig, folder, "normed.py", steps * 2 * groups, **keys).start()


def follower_of(rig, worker):
    return wait_for(lambda: rig.family(worker)[3:])[0]


def test_two_groups_equal_a_plain_loop_whatever_dies(rig, tmp_path):
    trial = normed(rig, tmp_path / "run", 40, groups=2)
    first, _ = trial.advance(4 * 4, trainers=2)
    with trial.expecting("notice", "process 1 of the group died of signal 9"):
        follower_of(rig, first).kill()
        trial.move_gate(10 * 4)
    with trial.expecting("notice", "continuing from"):
        rig.end(trial.run.info().servers[0])
        trial.move_gate(16 * 4)
    trial.advance(22 * 4)
    with trial.expecting("notice", "its group is seated again"):
        rig.end(next(name for name in rig.workers if not rig.trainer(name)))
    trial.advance(28 * 4)
    trial.finish()
    normed_loop.assert_equals_plain_pytorch(trial.run, 40, 4)
    assert not trial.told("notice", "rolling back")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_the_only_group_loses_no_step_with_a_follower(rig, tmp_path, number):
    trial = normed(rig, tmp_path / "run", 12, groups=1)
    ((worker, head),) = trial.advance(5 * 2).items()
    follower_of(rig, worker).send_signal(number)
    trial.open_gate()
    wait_for(lambda: is_gone(head), 20)
    trial.finish()
    normed_loop.assert_equals_plain_pytorch(trial.run, 12, 2)
    batches = [visit.batch for visit in trial.visits()]
    assert all(batches.count(batch) == 1 for batch in range(5 * 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "step", "hangs"),
    [
        ("forward", 0, False),
        ("backward", 2, False),
        ("after backward", 2, False),
        ("after the step", 2, False),
        ("backward", 2, True),
        ("after the step", 2, True),
    ],
)
def test_a_follower_may_die_or_hang_anywhere(rig, tmp_path, place, step, hangs):
    params = {"at": [place, step], "hangs": hangs, "mark": str(tmp_path / "mark")}
    keys = {"batch_size": 8, "shuffle": False, "solver": {"type": "sgd", "lr": RATE}}
    path = write_model(tmp_path, MLP + MISHAP)
    spec = rainband.RunSpec(model=path, params=params, processes_per_worker=2, **keys)
    result = (run := rig.client.submit(spec)).wait(timeout=60)
    assert result.state == "completed", result.failure
    notices = "\n".join(event.text for event in run.logs() if event.kind == "notice")
    assert ("of the group hangs" if hangs else "process 1 of the group died") in notices
    assert "rolling back" not in notices
    expected = PlainRun(write_model(tmp_path, MLP), 16, 1).train().model.state_dict()
    torch.testing.assert_close(run.state_dict(), expected, rtol=0, atol=1e-5)


def test_a_script_keeps_its_variables_and_its_lead(rig, tmp_path):
    def train(name, **keys):
        trial = Trial(rig, tmp_path / name, "scripted.py", 80, batches_per_step=4, **keys)
        script = {"model": None, "script": MODELS / "scripted.py", "args": ["--samples", "320"]}
        trial.spec = trial.spec.replace(script)
        return trial.start()

    plain = train("plain", workers=1)
    plain.finish()
    trial = train("groups", workers=2, processes_per_worker=2)
    follower_of(rig, next(iter(trial.advance(6 * 4, trainers=2)))).kill()
    trial.finish()
    torch.testing.assert_close(trial.run.state_dict(), plain.run.state_dict(), rtol=0, atol=1e-5)
    assert trial.run.info().eval == pytest.approx(plain.run.info().eval, abs=1e-5)
    trial.run.save_files(tmp_path)
    assert set((tmp_path / "files/steps.txt").read_text().split()) == set(map(str, range(20)))
