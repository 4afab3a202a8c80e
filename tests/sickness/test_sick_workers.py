"""A worker that is alive and wrong costs its own work, and nothing else."""

import pytest

from tests.chaos.rig import MODES, WORKERS
from tests.support.damage import unable_to_write
from tests.support.waiting import wait_for

pytestmark = pytest.mark.long

SICK, *WELL = WORKERS


def test_a_worker_that_lacks_a_package_fails_none_of_the_queued_runs(ailing):
    trials = [ailing("synchronous", 12, workers=1 + number % 3) for number in range(12)]
    for trial in trials:
        trial.sicken(SICK, "lacks a package")
        trial.open_gate()
        trial.start()
    for trial in trials:
        trial.finish()
        assert trial.miscounted() == {}
    assert {event.node for t in trials for event in t.told("worker_left", "failed")} == {SICK}


@pytest.mark.parametrize(
    ("ailment", "cause"),
    [
        ("lacks the path", "FileNotFoundError"),
        ("sees nothing", "train_data returned an empty dataset"),
        ("lacks memory", "lack of memory"),
        ("sees half", f"{SICK} sees 180 training samples"),
        ("sees other contents", "as many with other contents"),
    ],
)
def test_a_sick_joiner_is_suspended_however_long_a_step_takes(rig, ailing, ailment, cause):
    trial = ailing("synchronous", 90)
    trial.sicken(SICK, ailment)
    rig.client.drain(SICK)
    trial.start().advance(30, trainers=2)
    rig.client.undrain(SICK)
    wait_for(lambda: trial.told("notice", f"{SICK} is suspended"))
    assert cause in trial.suspended()[SICK].message
    trial.finish()
    assert trial.miscounted() == {}


def test_a_suspended_worker_is_shown_with_its_traceback_and_comes_back_once_mended(rig, ailing):
    trial = ailing("summing", 90)
    trial.sicken(SICK, "lacks a package")
    trial.start().advance(30, trainers=2)
    [notice] = wait_for(lambda: trial.told("notice", f"{SICK} is suspended"))
    for text in (notice.text, trial.suspended()[SICK].traceback):
        assert 'File "ailing.py"' in text
        assert "No module named 'a_package_that_is_missing'" in text
    suspensions = {node.name: node.benched_for for node in rig.client.nodes() if node.benched_for}
    assert suspensions == {SICK: (trial.run.name,)}
    trial.sicken(SICK, None)
    wait_for(lambda: len(trial.told("worker_joined", node=SICK)) > 1)
    (trial.folder / "hurry").touch()
    wait_for(lambda: SICK in trial.advance(min(trial.gate + 3, 87), trainers=2))
    trial.finish()
    assert trial.miscounted() == {}


def test_a_joiner_with_no_room_for_the_code_is_suspended(rig, ailing):
    rig.client.drain(SICK)
    trial = ailing("downpour", 90).start()
    trial.advance(30, trainers=2)
    with unable_to_write(rig.process(SICK).pid):
        rig.client.undrain(SICK)
        assert "--work-dir" in wait_for(trial.suspended)[SICK].message
        trial.finish()
    assert trial.miscounted() == {}


@pytest.mark.parametrize(
    ("mode", "ailment"),
    [
        *((mode, "gives nan") for mode in MODES),
        *((mode, "is wild") for mode in ("synchronous", "summing", "downpour")),
    ],
)
def test_a_worker_with_wrong_results_is_named_and_costs_no_sample(ailing, mode, ailment):
    trial = ailing(mode, 900, params={"pace": 0.02})
    trial.sicken(SICK, ailment)
    trial.start().advance(0, trainers=3)
    trial.open_gate()
    wait_for(lambda: trial.told("notice", f"{SICK} is suspended", SICK))
    (trial.folder / "hurry").touch()
    info = trial.finish()
    assert trial.miscounted() == {}
    assert info.eval["loss"] == pytest.approx(trial.run.state_dict()["counts"][:32].mean().item())
    [failure] = info.benched
    assert ("NaN" if ailment == "gives nan" else "wildly large") in failure.message


@pytest.mark.parametrize("mode", ["synchronous", "summing", "downpour"])
def test_a_batch_that_is_nan_everywhere_is_skipped_and_benches_nobody(ailing, mode):
    trial = ailing(mode, 90, params={"poisoned": [120]}).start()
    trial.advance(0, trainers=3)
    info = trial.outcome()
    lost = 1 if mode == "downpour" else 3
    assert (info.state, info.skipped, info.benched) == ("completed", lost, ())
    assert trial.miscounted() == dict.fromkeys(range(120, 120 + 4 * lost), 0)
    assert len({visit.pid for visit in trial.visits() if visit.batch == 30}) > 1


def test_averaging_counts_only_the_skips_that_are_in_a_row(ailing):
    mode = {"type": "averaging", "sync_freq": 1}
    trial = ailing("averaging", 90, workers=2, params={"poisoned": list(range(0, 360, 16))})
    trial.spec = trial.spec.replace({"mode": mode})
    info = trial.start().outcome()
    assert info.state == "completed", info.failure
    assert info.skipped >= 23


@pytest.mark.parametrize("ailment", ["sees half", "sees other contents"])
def test_the_majority_defines_the_data_even_if_it_comes_later(rig, ailing, ailment):
    trial = ailing("synchronous", 90)
    trial.sicken(SICK, ailment)
    for name in WELL:
        rig.client.drain(name)
    trial.start().advance(0)
    for name in WELL:
        rig.client.undrain(name)
    assert "its data differs" in wait_for(trial.suspended)[SICK].message
    trial.finish()
    assert trial.miscounted() == {}


def test_a_tie_about_the_data_fails_the_run_and_states_both_sides(rig, ailing):
    trial = ailing("synchronous", 90, workers=2)
    trial.sicken(SICK, "sees half")
    rig.client.drain(WELL[1])
    trial.start()
    info = trial.run.wait(60)
    assert info.state == "failed"
    assert "the workers disagree on the data" in info.failure.message
    assert f"{SICK} sees 180" in info.failure.message
    assert f"{WELL[0]} sees 360" in info.failure.message


def test_an_idle_worker_breaks_a_tie(rig, ailing):
    trial = ailing("synchronous", 90, workers=2)
    trial.sicken(SICK, "sees half")
    trial.sicken(WELL[0], "hangs in the data")
    rig.client.drain(WELL[1])
    trial.start().advance(0)
    rig.client.undrain(WELL[1])
    trial.sicken(WELL[0], None)
    rig.trainer(WELL[0]).kill()
    assert "its data differs" in wait_for(trial.suspended)[SICK].message
    trial.finish()
    assert trial.miscounted() == {}
