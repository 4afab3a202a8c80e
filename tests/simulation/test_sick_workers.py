"""Workers that are alive and wrong, with fast steps and with steps that outlast every deadline."""

import pytest

from rainband_coordinator.decide import steering
from rainband_coordinator.decide.records import State
from rainband_coordinator.decide.stalls import ENDING_SECONDS
from rainband_ps.decide.referee import Referee
from tests.simulation.summing import checks
from tests.simulation.summing.world import SummingWorld
from tests.simulation.test_promises import check_every_batch_once
from tests.simulation.world import EVAL_BATCHES, MODES, World

FAST, SLOW = 0.0, 40.0
SEEDS = {FAST: range(20), SLOW: range(3)}
ALL_MODES = [*MODES, "summing"]
paces = pytest.mark.parametrize("seconds", [FAST, SLOW], ids=["fast", "slow"])
modes = pytest.mark.parametrize("mode", ALL_MODES)


class Ward:
    """It has one worker more than the run wants. Some fall sick, once a step has been taken."""

    most_ticks = 20_000

    def prepare(self, seconds, sickness, patients):
        self.seconds_a_batch, self.sickness, self.patients = seconds, sickness, patients
        self.tick_seconds = 0.9 if seconds else self.tick_seconds
        self.poisoned, self.sick = {self.plan.total_batches}, []
        self.stops_after = self.stopped_at = self.fell_sick_at = None
        for node in self.nodes.values():
            node.batch_seconds = seconds
        return self

    def _first_nodes(self):
        return [self.worker_kind] * (self.spec.workers + 1) + [self.server_kind] * self.spec.shards

    def _coordinate(self, awake):
        if self.run.progress.steps and self.fell_sick_at is None:
            self.fell_sick_at = self.now
            seated = [self.nodes[seat.name] for seat in self.run.seats.values()]
            self.sick = seated[: self.patients]
            for node in self.sick:
                node.sickness = self.sickness
        if self.stops_after and self.sick and self.now > self.fell_sick_at + self.stops_after:
            self.stops_after, self.stopped_at = None, self.now
            steering.stop(self.life)
        super()._coordinate(awake)


class ServersWard(Ward, World):
    def _make_spec(self, mode, workers, shards):
        spec, _ = super()._make_spec(mode, workers, shards)
        spec = spec.replace({"epochs": 2 if self.is_slow else 8})
        return spec, spec.to_json()


class SummingWard(Ward, SummingWorld):
    @property
    def epochs(self):
        return 2 if self.is_slow else 8


def make(seed, mode, seconds, sickness, patients=1):
    kind = type("Ward", (SummingWard if mode == "summing" else ServersWard,), {"is_slow": seconds})
    world = kind(seed) if mode == "summing" else kind(seed, mode)
    return world.prepare(seconds, sickness, patients)


def play(world):
    world.history, world.position = world.play(faults=0)
    return world


def check_whole(world):
    (checks.check_completed if isinstance(world, SummingWorld) else check_every_batch_once)(world)
    assert world.position.skipped == 0
    assert world.position.eval == {"id": (EVAL_BATCHES - 1) / 2}


def suspended(world):
    return {text.split()[0] for text in world.notices if "is suspended" in text}


@paces
@modes
def test_a_worker_that_gives_nan_costs_no_batch_and_is_suspended_alone(mode, seconds):
    worlds = [play(make(seed, mode, seconds, "nan")) for seed in SEEDS[seconds]]
    for world in worlds:
        if not (mode == "summing" and world.loop_steps and world.spec.workers == 1):
            check_whole(world)
        assert suspended(world) <= {node.name for node in world.sick}
    assert sum(bool(suspended(world)) for world in worlds) >= len(worlds) / 3


@pytest.mark.parametrize("mode", MODES)
def test_wild_results_never_reach_the_weights(mode):
    worlds = [play(make(seed, mode, FAST, "wild")) for seed in SEEDS[FAST]]
    for world in worlds:
        check_whole(world)
        assert {push.norm for update in world.history for push in update} == {1.0}
    assert sum(bool(suspended(world)) for world in worlds) >= len(worlds) / 3


def test_the_simulation_notices_a_referee_that_doubts_nothing(monkeypatch):
    monkeypatch.setattr(Referee, "stands", lambda self, seat, push, now: True)
    assert play(make(0, "downpour", FAST, "nan")).position.skipped


@paces
@modes
def test_a_run_gets_past_a_worker_that_hangs_even_if_it_is_the_only_one(mode, seconds):
    worlds = [play(make(seed, mode, seconds, "hangs")) for seed in SEEDS[seconds]]
    for world in worlds:
        check_whole(world)
    assert seconds or any(world.spec.workers == 1 for world in worlds)


def test_workers_that_hang_in_an_exchange_lose_their_slots():
    worlds = [make(seed, "elastic", FAST, "hangs", patients=2) for seed in SEEDS[FAST]]
    for world in (world for world in worlds if world.spec.workers > 2):
        check_whole(play(world))
    assert any(world.fired["no_free_slot"] > 20 for world in worlds)


@modes
def test_slow_steps_alone_suspend_and_kill_nobody(mode):
    for seed in SEEDS[SLOW]:
        world = play(make(seed, mode, SLOW, None))
        check_whole(world)
        assert not world.notices


@paces
@modes
def test_a_run_in_which_all_hang_can_be_stopped(mode, seconds):
    for seed in SEEDS[SLOW]:
        world = make(seed, mode, seconds, "hangs", patients=4)
        world.stops_after = 1
        play(world)
        # The replicas hand in before it stops, and theirs may be the run's last batches.
        assert (
            world.run.state == State.STOPPED or world.position.frontier == world.plan.total_batches
        )
        longest_lease = seconds * max(3 * world.spec.workers, EVAL_BATCHES)
        assert world.now - world.stopped_at < 15 + 3 * longest_lease + ENDING_SECONDS + 20
        assert mode == "summing" or world.position.samples  # or else the state hangs with them
