"""Seeded schedules of faults with the optimizer on the workers, with a test per promise."""

from collections import Counter
from contextlib import suppress

import pytest

from rainband_coordinator.decide.records import State
from rainband_ps.decide.on_workers.recovery import Recovery
from rainband_ps.decide.on_workers.step_log import StepLog
from tests.simulation.summing import checks
from tests.simulation.summing.server import Server
from tests.simulation.summing.worker import Worker
from tests.simulation.summing.world import (
    ALL_FAULTS,
    ORDERLY,
    SERVER_FAULTS,
    SummingWorld,
    make_spec,
)
from tests.simulation.world import Hang


def play(seeds, faults=ALL_FAULTS, ending=None, kind=SummingWorld):
    for seed in range(seeds):
        world = kind(seed, faults, ending)
        try:
            world.history, world.position = world.play(faults=seed % 12 if faults else 0)
        except Exception as error:
            error.add_note(f"in {kind.__name__}({seed}, {faults!r}, {ending!r})")
            raise
        yield world


def assert_fired(worlds, *faults, times=5):
    fired = sum((world.fired for world in worlds), Counter())
    assert not [fault for fault in faults if fired[fault] < times], fired


@pytest.fixture(scope="module")
def worlds():
    return list(play(200))


def test_the_result_holds_every_step_once_each_computed_on_the_one_before(worlds):
    for world in worlds:
        checks.check_completed(world)
    assert_fired(worlds, *ALL_FAULTS, "spread", "late_save", "alone")
    assert sum(bool(world.position.skipped) for world in worlds) >= 5
    assert len({(world.loop_steps, world.pacing.in_one_push) for world in worlds}) == 4


def test_all_who_contribute_to_a_step_hold_the_same_history(worlds):
    assert not any(world.audit.strays for world in worlds)
    assert_fired(worlds, "uneven", "spoiled", "load")


def test_only_the_loss_of_every_copy_of_the_state_goes_back_to_a_checkpoint(worlds):
    for world in worlds:
        checks.check_nothing_held_is_lost(world)
    beginnings = [each for world in worlds for each in world.audit.beginnings]
    assert sum(each.is_from_checkpoint and each.step < each.applied for each in beginnings) >= 5
    assert_fired(worlds, "kill_workers", "lost")


def test_the_kept_steps_are_bounded(worlds):
    assert all(world.most_kept <= world.kept_steps for world in worlds)
    assert_fired(worlds, "mean_gone", "stall", "slow_worker", "slow_transfer")


def test_nothing_hangs(worlds):
    """`play` raises for a run that does not finish. One without servers must say why."""
    assert not any(world.silent_waits for world in worlds)


def test_a_servers_death_recomputes_no_step_that_a_worker_had_applied():
    worlds = list(play(80, (*SERVER_FAULTS, "pause")))
    for world in worlds:
        checks.check_completed(world)
        checks.check_nothing_is_lost(world)
    assert_fired(worlds, *SERVER_FAULTS, "uneven", "paused")


def test_leaving_in_good_order_and_pausing_lose_no_step():
    worlds = list(play(80, ORDERLY))
    for world in worlds:
        checks.check_completed(world)
        checks.check_nothing_is_lost(world)
    assert_fired(worlds, *ORDERLY, "paused", "spread")


@pytest.mark.parametrize("faults", [ORDERLY, SERVER_FAULTS])
def test_a_stopped_run_keeps_its_last_step(faults):
    worlds = list(play(60, faults, "stop"))
    for world in worlds:
        checks.check_steps(world)
        checks.check_nothing_is_lost(world)
    stopped = [world for world in worlds if world.run.state == State.STOPPED]
    assert 5 <= sum(world.fired["loop_left"] for world in stopped) <= len(stopped) - 5


def test_early_stopping_ends_on_the_best_weights_and_reports_those():
    worlds = list(play(100, ALL_FAULTS, "early_stopping"))
    for world in worlds:
        checks.check_best_weights(world)
    assert sum(world.run.progress.steps < world.plan.total_steps for world in worlds) >= 15
    assert_fired(worlds, "kill_server", "kill_workers", "load")


class LongWorld(SummingWorld):
    """Of three workers, with faults only near its start."""

    epochs, fault_ticks = 12, 30

    def batch_seconds(self):
        return 1.0

    def _make_spec(self, mode, workers, shards):
        return super()._make_spec(mode, 3, shards)


def test_a_joiner_gets_in():
    worlds = list(play(12, ("kill_saver", "join"), kind=LongWorld))
    for world in worlds:
        contributors = {push.worker for mean in world.history for push in mean.pushes}
        early = [each for each in world.trainers if each.came_at_step < world.plan.total_steps / 2]
        assert {trainer.name for trainer in early} <= contributors
    assert_fired(worlds, "kill_saver", "join", "load", "slow_transfer")


class UnevenWorld(LongWorld):
    def _first_nodes(self):
        return [Worker, Worker, Worker, Server]

    def batch_seconds(self):
        return 2.0 if self.nodes else 8.0


def test_a_worker_that_is_four_times_slower_gets_almost_no_batches():
    worlds = [world for world in play(6, (), kind=UnevenWorld) if world.pacing.in_one_push]
    pushes = [push for world in worlds for mean in world.history for push in mean.pushes]
    batches = Counter(push.worker for push in pushes for _ in push.batches)
    assert batches["Worker-1"] < 0.03 * batches.total()


class GroupsWorld(SummingWorld):
    """The servers see only a group's lanes, so a step has more batches than there are seats."""

    epochs = 4

    def lanes(self):
        return self.random.randint(1, 3)

    def _make_spec(self, mode, workers, shards):
        spec = make_spec(workers, shards, False, 2, self.epochs, False)[0]
        spec = spec.replace({"batches_per_step": 5})
        return spec, spec.to_json()


def test_groups_keep_every_promise():
    worlds = list(play(36, kind=GroupsWorld))
    for world in worlds:
        checks.check_completed(world)
        checks.check_nothing_held_is_lost(world)
        assert not world.audit.strays
        assert not world.silent_waits
    assert_fired(worlds, "kill_worker", "kill_server", "load")


class TwoBesideThree(GroupsWorld):
    def lanes(self):
        return 3 if self.nodes else 2

    def batch_seconds(self):
        return 4.0

    def _first_nodes(self):
        return [Worker, Worker, Server]

    def _make_spec(self, mode, workers, shards):
        return super()._make_spec(mode, 2, shards)


def test_unequal_groups_get_shares_to_match_from_the_first_step():
    for world in play(10, (), kind=TwoBesideThree):
        if world.poisoned.isdisjoint(range(5)):
            pushes = world.history[0].pushes
            shares = {world.nodes[push.worker].lanes: len(push.batches) for push in pushes}
            assert shares == {2: 2, 3: 3}


def test_the_simulation_notices_a_recovery_that_waits_for_nobody(monkeypatch):
    monkeypatch.setattr(Recovery, "awaited", lambda self, assignment, now: [])
    with pytest.raises(AssertionError, match="a step that a live worker held was recomputed"):
        list(map(checks.check_nothing_held_is_lost, play(200, SERVER_FAULTS)))


def check_steps_of_all_that_end():
    for seed in range(400):
        world = SummingWorld(seed, SERVER_FAULTS)
        with suppress(Hang):
            world.history, _ = world.play(faults=seed % 12)
            checks.check_steps(world)


def test_the_simulation_notices_when_equal_steps_are_taken_for_equal_states(monkeypatch):
    def step_of(self, position, seat):
        return self._plan.step_of(position.frontier) if position else None

    monkeypatch.setattr(StepLog, "step_of", step_of)
    monkeypatch.setattr(Recovery, "awaited", lambda self, assignment, now: [])
    with pytest.raises(AssertionError, match="a batch was computed on other weights"):
        check_steps_of_all_that_end()
