"""Workers and servers that come, go, freeze and crash during a run."""

import signal
from collections import Counter

import pytest

from tests.chaos.rig import WORKERS, frozen
from tests.support.waiting import wait_for


def computed_by(trial, trainer):
    return [visit.batch for visit in trial.visits() if visit.pid == trainer.pid]


pytestmark = pytest.mark.long


def test_a_crashed_trainer_is_replaced(counting):
    trial = counting("synchronous", 90, params={"crash_at": 30}).start()
    trial.advance(0, trainers=3)
    with trial.expecting("notice", "new trainer after: ValueError: batch 30 is cursed"):
        trial.advance(60, trainers=3)
    trial.finish()
    assert len(trial.told("worker_left", "failed")) == 1
    assert trial.miscounted() == {}


def test_the_same_crash_again_and_again_fails_the_run_with_the_users_traceback(counting):
    trial = counting("synchronous", 90, params={"crash_at": 30, "crash_always": True}).start()
    result = trial.outcome()
    assert result.state == "failed"
    assert len(trial.told("worker_left", "failed", result.failure.node)) >= 3
    assert result.failure.message == "ValueError: batch 30 is cursed"
    assert 'File "counting.py"' in result.failure.traceback
    assert "rainband_worker" not in result.failure.traceback


def test_a_frozen_worker_loses_its_leases_and_keeps_its_seat(rig, counting):
    trial = counting("downpour", 150).start()
    trial.advance(0, trainers=3)
    worker, trainer = trial.advance(30, trainers=3).popitem()
    with frozen(rig.family(worker)):
        wait_for(lambda: trial.told("worker_left", "lost", worker))
        trial.advance(60, trainers=2)
        wait_for(lambda: {visit.batch for visit in trial.visits()} >= set(range(60)))
        before = computed_by(trial, trainer)
    assert trial.advance(90, trainers=3)[worker] == trainer
    # It finished the batch that it had in hand, which another had done meanwhile.
    stale = computed_by(trial, trainer)[len(before)]
    assert [visit.batch for visit in trial.visits()].count(stale) == 2
    trial.finish()
    assert trial.miscounted() == {}


def test_a_worker_joins_in_mid_run_and_the_others_go_on(rig, counting):
    with rig.down(WORKERS[0]):
        wait_for(lambda: WORKERS[0] not in rig.attached())
        trial = counting("synchronous", 90).start()
        first = trial.advance(30, trainers=2)
    everyone = trial.advance(30, trainers=3)
    newcomer = everyone.pop(WORKERS[0])
    trial.finish()
    assert everyone == first
    assert min(computed_by(trial, newcomer)) >= 30
    assert {visit.pid for visit in trial.visits()} == {t.pid for t in [*first.values(), newcomer]}
    assert trial.miscounted() == {}


def test_below_min_workers_the_run_waits_and_says_why(rig, counting):
    trial = counting("downpour", 90, min_workers=3).start()
    worker, _ = trial.advance(30, trainers=3).popitem()
    with rig.down(worker):
        wait_for(lambda: trial.told("worker_left", "lost", worker))
        possible = len(trial.visits()) + 2  # with the batches that the others have in hand
        trial.open_gate()
        wait_for(lambda: "it needs 3 and the cluster has 2" in trial.run.info().reason)
        wait_for(lambda: trial.run.info().samples >= possible * trial.spec.batch_size)
        assert len(trial.visits()) == possible
    trial.finish()
    assert trial.miscounted() == {}


def test_sigterm_makes_a_worker_finish_the_work_in_hand_and_exit(rig, counting):
    trial = counting("downpour", 300, params={"pace": 0.05}).start()
    (trial.folder / "hurry").touch()
    worker, trainer = trial.advance(30, trainers=3).popitem()
    (trial.folder / "hurry").unlink()  # or it might do the whole run before it hears the news
    before = computed_by(trial, trainer)
    agent, log = rig.process(worker), rig.cluster.logs / f"{worker}.log"
    goodbyes = log.read_text().count('"leaving"')
    with trial.expecting("worker_left", "left", worker):
        agent.terminate()
        wait_for(lambda: log.read_text().count('"leaving"') > goodbyes)
        (trial.folder / f"{trainer.pid}.pass").touch()
    rig.successor(worker, agent)
    assert f"{worker} died: exit status 0; starting it again" in rig.notices
    (trial.folder / "hurry").touch()
    trial.finish()
    in_hand = computed_by(trial, trainer)[len(before) :]
    times = Counter(visit.batch for visit in trial.visits())
    assert {times[batch] for batch in in_hand} == {1}
    assert not trial.told("worker_left", "lost", worker)
    assert trial.miscounted() == {}


def test_sigterm_makes_a_server_hand_over_with_no_step_lost(rig, counting):
    trial = counting("synchronous", 90, checkpoint={"interval": 1000}).start()
    trial.advance(51)
    server = trial.run.info().servers[0]
    with trial.expecting("notice", "continuing from the checkpoint at step 17"):
        rig.end(server, signal.SIGTERM)
    assert f"{server} died: exit status 0; starting it again" in rig.notices
    servers = wait_for(lambda: trial.run.info().servers)
    assert len(servers) == 2
    assert server not in servers
    trial.finish()
    assert not trial.told("notice", "rolling back")
    assert trial.miscounted() == {}


def test_sigterm_makes_the_coordinator_exit_cleanly_and_the_run_goes_on(rig, counting):
    trial = counting("averaging", 90).start()
    trial.advance(30)
    log = rig.cluster.logs / "coordinator.log"
    start = log.stat().st_size
    with trial.expecting("reconnecting"):
        rig.end("coordinator", signal.SIGTERM)
    assert "coordinator died: exit status 0; starting it again" in rig.notices
    assert b"Traceback" not in log.read_bytes()[start:]
    trial.finish()
    assert trial.miscounted() == {}
