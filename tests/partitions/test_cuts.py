"""Links are cut for longer than it takes to be given up for dead, and no process dies."""

import time

import pytest

from tests.partitions.trials import conclude, train_on, until

pytestmark = pytest.mark.timeout(400)

SECONDS = 8
KINDS = ["script", "servers", "diloco"]


@pytest.mark.parametrize("kind", KINDS)
def test_training_goes_on_and_is_kept_while_the_head_is_cut_off(rig, training, kind):
    trial = training(rig, kind)
    with rig.cut(["coordinator"], rig.hosts):
        time.sleep(SECONDS - 1.5)
        late = trial.position()
        time.sleep(1.5)
        assert trial.position() > late
    rig.await_whole()
    train_on(trial)
    conclude(trial)


@pytest.mark.parametrize("kind", KINDS)
def test_no_step_is_lost_when_every_machine_is_cut_off_from_every_other(rig, training, kind):
    trial = training(rig, kind)
    with rig.cut(rig.hosts, rig.hosts):
        time.sleep(SECONDS)
    rig.await_whole()
    train_on(trial)
    conclude(trial)


def test_a_run_goes_on_while_one_worker_cannot_reach_a_server(rig, training):
    trial = training(rig, "script", steps=1000)  # the others train on all the while
    notices = len(trial.told("notice"))
    with rig.cut(rig.workers[:1], trial.run.info().servers[:1]):
        train_on(trial)
        until(trial, lambda: len(trial.told("notice")) > notices)  # the coordinator has acted on it
        train_on(trial)
        conclude(trial)
