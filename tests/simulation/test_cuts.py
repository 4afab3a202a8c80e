"""Seeded schedules of cut links: while a live process holds finished steps, none is thrown away."""

import math
from itertools import pairwise

import pytest

from rainband_coordinator.decide import steering
from rainband_coordinator.decide.absence import Absences
from rainband_ps.decide.on_servers import StateOnServers
from tests.simulation import test_diloco
from tests.simulation.summing import checks
from tests.simulation.summing.test_summing_promises import assert_fired
from tests.simulation.summing.test_summing_promises import play as play_summing
from tests.simulation.summing.world import ALL_FAULTS, SummingWorld
from tests.simulation.test_promises import check_every_batch_once
from tests.simulation.world import CUTS, FAULTS, HEAD, MODES, World

NOBODY_DIES = (*CUTS, "freeze", "join")


class LongerWorld(SummingWorld):
    epochs, fault_ticks = 8, 300


def play(kind, mode, faults, seeds):
    for seed in range(seeds):
        world = type("World", (kind,), {"faults": faults, "seconds_a_batch": 0.5})(seed, mode)
        try:
            world.history, world.position = world.play(faults=1 + seed % 8)
        except Exception as error:
            error.add_note(f"in {kind.__name__}({seed}, {mode!r}) with {faults}")
            raise
        yield world


def check_servers_lost_nothing(world):
    for before, after in pairwise(world.leaders):
        assert after.began_with == before.history, "an update that a live server held was dropped"


def test_workers_that_hold_the_state_lose_no_step_to_a_cut():
    worlds = list(play_summing(150, NOBODY_DIES, kind=LongerWorld))
    for world in worlds:
        checks.check_completed(world)
        checks.check_nothing_is_lost(world)
    assert_fired(worlds, *CUTS, times=10)
    assert sum(any("moving off" in text for text in world.notices) for world in worlds) >= 3


@pytest.mark.parametrize("mode", MODES)
def test_servers_that_hold_the_state_lose_no_update_to_a_cut(mode):
    worlds = list(play(World, mode, NOBODY_DIES, 60))
    for world in worlds:
        check_every_batch_once(world)
        check_servers_lost_nothing(world)
    assert_fired(worlds, *CUTS)


@pytest.mark.parametrize("mode", test_diloco.MODES)
def test_diloco_loses_no_outer_step_to_a_cut(mode):
    worlds = list(play(test_diloco.StreamingWorld, mode, NOBODY_DIES, 60))
    for world in worlds:
        check_servers_lost_nothing(world)
    assert_fired(worlds, *CUTS)


def test_a_pause_is_saved_by_a_worker_that_can_reach_the_coordinator():
    class HalfCutWorld(LongerWorld):
        def batch_seconds(self):
            return 1.0

        def _make_spec(self, mode, workers, shards):
            return super()._make_spec(mode, 2, shards)

        def _first_nodes(self):
            return [self.worker_kind, self.worker_kind, self.server_kind]

        def drift_if_due(self, trainer):
            if trainer.state.step == 3 and not self.cuts:
                self.cuts[frozenset((trainer.name, HEAD))] = self.now, math.inf
            elif trainer.session.first.assignment.away and not self.fired["paused"]:
                steering.pause(self.life)

    worlds = list(play_summing(20, (), kind=HalfCutWorld))
    for world in worlds:
        checks.check_nothing_is_lost(world)
        assert world.fired["paused"]


def trained_twice_in_diloco(faults):
    worlds = list(play(test_diloco.StreamingWorld, "explicit", faults, 40))
    assert_fired(worlds, *faults, times=20)
    sound = (world for world in worlds if not world.position.skipped)
    return sum(max(world.trained.values()) > 1 for world in sound)


@pytest.mark.parametrize("fault", ["cut_head", "pause"])
def test_no_replica_trains_a_batch_twice_for_a_pause_or_a_cut_of_the_head(fault):
    assert not trained_twice_in_diloco([fault])


def test_cuts_together_with_deaths_keep_every_other_promise():
    for world in play_summing(100, (*ALL_FAULTS, *CUTS)):
        checks.check_completed(world)
    for world in play(World, "downpour", (*FAULTS, *CUTS), 100):
        check_every_batch_once(world)


def test_the_simulation_notices_when_silence_is_taken_for_death(monkeypatch):
    def all_that_are_away(self, run, nodes, *_):
        return [nodes[key] for key in run.nodes if nodes[key].away_since is not None]

    monkeypatch.setattr(Absences, "given_up", all_that_are_away)
    with pytest.raises(AssertionError, match="a step that had been applied was recomputed"):
        list(map(checks.check_nothing_is_lost, play_summing(150, CUTS, kind=LongerWorld)))
    with pytest.raises(AssertionError, match="an update that a live server held was dropped"):
        list(map(check_servers_lost_nothing, play(World, "downpour", CUTS, 60)))


def test_the_simulation_notices_a_pause_that_does_not_wait_for_replicas(monkeypatch):
    monkeypatch.setattr(StateOnServers, "delays", lambda *_: False)
    assert trained_twice_in_diloco(["pause"])
