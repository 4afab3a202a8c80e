"""One worker's weights change by themselves, at a random step of a seeded schedule."""

import pytest

from rainband_coordinator.decide import steering
from rainband_ps.decide.on_workers.saver import WorkerSaver
from tests.simulation.summing import checks
from tests.simulation.summing.server import Server
from tests.simulation.summing.test_summing_promises import assert_fired, play
from tests.simulation.summing.worker import Worker
from tests.simulation.summing.world import SummingWorld


class DriftingWorld(SummingWorld):
    epochs = 4

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.kept_steps = 8  # so that nobody falls out, and there is always a majority

    def _make_spec(self, mode, workers, shards):
        return super()._make_spec(mode, 3 + workers // 4, shards)

    def _first_nodes(self):
        return [Worker] * self.spec.workers + [Server] * self.spec.shards

    def batch_seconds(self):
        return 0.0

    def transfer(self):
        return 0.0

    def drift_if_due(self, trainer):
        is_last = trainer.state.step == self.plan.total_steps
        is_together = all(each.state.step >= trainer.state.step - 1 > 0 for each in self.trainers)
        if (
            is_together
            and not self.fired["drift"]
            and self.happens("drift", 0.5 if is_last else 0.03)
        ):
            trainer.state.drift += 1
            self.fired["drift_at_the_end"] += is_last


def check_the_majority_stands(world):
    checks.check_completed(world)
    assert not world.checkpoints[world.run.saved.files[0]].drift, "the odd weights were saved"
    assert len(world.audit.first.leader.report(world.now).notices) == world.fired["drift"]


def test_the_majority_stands_and_the_odd_one_is_named_once():
    worlds = list(play(100, (), kind=DriftingWorld))
    for world in worlds:
        check_the_majority_stands(world)
    assert_fired(worlds, "drift", "drift_at_the_end", "load")
    # Its gradient counts only where it was the first to end all of a step's batches, alone.
    for mean in (mean for world in worlds for mean in world.history):
        assert len({push.drift for push in mean.pushes}) <= 1


def test_a_pause_saves_no_weights_that_the_others_have_not_borne_out():
    class PausedWorld(DriftingWorld):
        def drift_if_due(self, trainer):
            if trainer.state.step == 5 and not self.fired["drift"]:
                trainer.state.drift = self.fired["drift"] = 1
                steering.pause(self.life)

    worlds = list(play(60, (), kind=PausedWorld))
    for world in worlds:
        assert not world.checkpoints[world.run.saved.files[0]].drift
    assert_fired(worlds, "paused")


def test_the_simulation_notices_when_the_odd_ones_checkpoint_is_trusted(monkeypatch):
    monkeypatch.setattr(WorkerSaver, "distrust", lambda self, seat: None)
    with pytest.raises(AssertionError):
        list(map(check_the_majority_stands, play(100, (), kind=DriftingWorld)))
