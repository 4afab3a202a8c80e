"""Code that hangs holds up neither its run, if another worker is sound, nor the run's end."""

import psutil
import pytest

from tests.chaos.rig import WORKERS, is_gone
from tests.support.waiting import wait_for

pytestmark = pytest.mark.long

SICK, *WELL = WORKERS


def hung(trial):
    return [psutil.Process(int(path.stem)) for path in trial.folder.glob("*.hung")]


@pytest.mark.parametrize(
    ("mode", "ailment", "reason"),
    [
        ("synchronous", "hangs in the data", f"waiting for {SICK} to build the model and open"),
        ("synchronous", "hangs", f"{SICK} has been busy with batch 0"),
    ],
)
def test_a_run_whose_only_worker_hangs_names_it_and_goes_to_an_idle_one(
    rig, ailing, mode, ailment, reason
):
    trial = ailing(mode, 30, workers=1)
    trial.sicken(SICK, ailment)
    for name in WELL:
        rig.client.drain(name)
    trial.start()
    wait_for(lambda: reason in trial.run.info().reason)
    [trainer] = wait_for(lambda: hung(trial))
    rig.client.undrain(WELL[0])
    trial.finish()
    assert trial.miscounted() == {}
    wait_for(lambda: is_gone(trainer))


def test_runs_that_hang_can_be_stopped_paused_and_deleted(ailing):
    modes = "synchronous", "downpour", "summing"
    stopped, paused, deleted = trials = [ailing(mode, 30, workers=1).start() for mode in modes]
    for trial in trials:
        [worker] = trial.advance(10)
        trial.sicken(worker, "hangs")
        trial.open_gate()
    trainers = [wait_for(lambda trial=trial: hung(trial))[0] for trial in trials]
    stopped.run.stop()
    paused.run.pause()
    deleted.run.stop()
    assert [trial.run.wait(90).state for trial in trials] == ["stopped", "paused", "stopped"]
    deleted.run.delete()
    wait_for(lambda: all(map(is_gone, trainers)))
    assert stopped.run.state_dict()["counts"].sum() == pytest.approx(11 * 4)
    for worker in WORKERS:
        paused.sicken(worker, None)
    paused.run.resume()
    assert paused.run.wait(60).state == "completed"
    assert paused.miscounted() == {}
