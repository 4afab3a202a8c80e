"""A run whose own code is at fault fails, and whatever ends a run, its training is kept."""

import pytest

from tests.chaos.rig import WORKERS
from tests.support.commands import write_model
from tests.support.waiting import wait_for

pytestmark = pytest.mark.long

RARELY = {"checkpoint": {"interval": 1000}}
RAISES_AFTER_A_STEP = """
def train_loop(run):
    for inputs, labels in run.batches():
        loss = nn.functional.cross_entropy(run.model(inputs), labels)
        loss.backward()
        run.step(loss)
        run.model.no_such_thing
"""
RANDOM_SAMPLES = """
import random

class Noisy:
    def __len__(self): return 64
    def __getitem__(self, index): return torch.full([4], random.SystemRandom().random()), 0

def train_data(): return Noisy()
"""
RANDOM_SET = """
import numpy as np

def train_data():
    inputs = torch.from_numpy(np.random.default_rng().normal(size=(64, 4))).float()
    return TensorDataset(inputs, torch.zeros(64).long())
"""


def test_a_loop_that_raises_after_every_step_fails_and_meanwhile_the_reason_is_true(rig, tmp_path):
    keys = {"batch_size": 4, "epochs": 1000, "mode": {"optimizer_on": "servers"}}
    run = rig.client.submit(write_model(tmp_path, RAISES_AFTER_A_STEP), **keys)
    reasons = set()
    wait_for(lambda: reasons.add(run.info().reason) or not run.last_seen.is_active)
    info = run.info()
    assert info.state == "failed"
    assert "no_such_thing" in info.failure.message
    assert 'File "model.py"' in info.failure.traceback
    assert info.steps > 0
    assert not [r for r in reasons if r.endswith("the cluster has 3")]


@pytest.mark.parametrize("mode", ["synchronous", "summing", "downpour"])
def test_a_run_that_fails_before_its_first_checkpoint_can_be_exported_and_resumed(ailing, mode):
    trial = ailing(mode, 90, **RARELY).start()
    trial.advance(30, trainers=3)
    for worker in WORKERS:
        trial.sicken(worker, "raises")
    info = trial.outcome()
    assert (info.state, info.failure.message) == ("failed", "OSError: this machine is cursed")
    counts = trial.run.state_dict()["counts"]
    assert counts.sum() == pytest.approx(info.samples)
    assert info.samples >= 30 * 4
    for worker in WORKERS:
        trial.sicken(worker, None)
    trial.run.resume()
    assert trial.run.wait(60).state == "completed"
    assert trial.miscounted() == {}


@pytest.mark.parametrize("mode", ["synchronous", "summing"])
def test_a_batch_that_raises_everywhere_costs_none_of_the_steps_before_it(ailing, mode):
    trial = ailing(mode, 90, params={"crash_at": 30, "crash_always": True}, **RARELY).start()
    info = trial.outcome()
    assert (info.state, info.steps) == ("failed", 10)
    assert trial.miscounted() == dict.fromkeys(range(120, 360), 0)


@pytest.mark.parametrize("mode", ["synchronous", "summing", "elastic"])
def test_a_run_that_raises_in_its_evaluation_keeps_all_of_its_training(ailing, mode):
    trial = ailing(mode, 30, **RARELY)
    for worker in WORKERS:
        trial.sicken(worker, "raises in evaluation")
    info = trial.start().outcome()
    assert (info.state, info.samples) == ("failed", trial.samples)
    assert info.failure.message == "ValueError: the held-out set is cursed"
    assert trial.miscounted() == {}


def test_a_stop_saves_before_it_evaluates(rig, ailing):
    trial = ailing("synchronous", 90, **RARELY).start()
    trial.advance(30, trainers=3)
    server = trial.run.info().servers[0]
    with trial.expecting("checkpoint"):
        trial.run.stop()
    assert trial.run.info().is_active
    rig.end(server)
    info = trial.outcome()
    assert (info.state, info.steps) == ("stopped", 10)
    assert trial.miscounted() == dict.fromkeys(range(120, 360), 0)


def test_stopping_a_paused_run_marks_its_score_as_old(ailing):
    trial = ailing("synchronous", 90, eval={"interval": 4}).start()
    trial.advance(33)
    wait_for(lambda: trial.run.info().eval_step == 8)
    trial.run.pause()
    trial.run.wait(60)
    info = trial.run.stop()
    assert (info.state, info.steps, info.eval_step) == ("stopped", 11, 8)


@pytest.mark.parametrize("changes", [RANDOM_SAMPLES, RANDOM_SET], ids=["samples", "whole set"])
def test_data_with_randomness_of_its_own_trains_on_every_worker(rig, tmp_path, changes):
    run = rig.client.submit(write_model(tmp_path, changes), workers=3, min_workers=3, batch_size=4)
    info = run.wait(60)
    assert (info.state, info.samples, info.benched) == ("completed", 64, ()), info.failure
