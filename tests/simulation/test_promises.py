"""Thousands of seeded schedules of faults against the deciding code, with a test per promise."""

from collections import Counter

import pytest

from rainband_ps.decide.ledger import Ledger
from tests.simulation.world import EVAL_BATCHES, PACINGS, World

SEEDS = range(400)


def play(seed, mode):
    world = World(seed, mode)
    try:
        world.history, world.position = world.play(faults=seed % 12)
    except Exception as error:
        error.add_note(f"in World({seed}, {mode!r})")
        raise
    return world


@pytest.fixture(scope="module", params=PACINGS)
def worlds(request):
    return [play(seed, request.param) for seed in SEEDS]


def check_every_batch_once(world):
    pushes = [push for update in world.history for push in update]
    applied = Counter(batch for push in pushes for batch in push.batches)
    assert set(applied.values()) == {1}
    assert world.poisoned.isdisjoint(applied)
    assert len(applied) + world.position.skipped == world.plan.total_batches
    assert world.position.samples == sum(len(world.plan.positions(batch)) for batch in applied)
    assert bool(world.position.skipped) == (min(world.poisoned) < world.plan.total_batches)


def test_the_same_model(worlds):
    """At barriers, an update holds its round's batches, all computed on the update before it."""
    for world in worlds:
        plan, pacing = world.plan, world.pacing
        for version, update in enumerate(world.history):
            staleness = {version - seen for push in update for seen in push.based_on}
            if pacing.round_steps:
                assert staleness == {0}
            elif pacing.max_staleness is not None:
                assert max(staleness) <= pacing.max_staleness
        if pacing.all_or_nothing:
            steps = [set(plan.batches_of(step)) for step in range(plan.total_steps)]
            updates = [{b for push in update for b in push.batches} for update in world.history]
            assert updates == [step for step in steps if world.poisoned.isdisjoint(step)]
        # Each evaluation batch scores its own number, so the mean shows any miscount.
        assert world.position.eval == {"id": (EVAL_BATCHES - 1) / 2}


def test_every_batch_once(worlds):
    for world in worlds:
        check_every_batch_once(world)


def test_any_process_may_die(worlds):
    fired = sum((world.fired for world in worlds), Counter())
    for fault in ("kill_worker", "kill_server", "coordinator", "freeze", "hang_up", "retry"):
        assert fired[fault] >= 30, fired
    rollbacks = [rollback for world in worlds for rollback in world.rollbacks]
    assert sum(bool(newest) for newest, _ in rollbacks) >= 30
    assert all(restored == newest for newest, restored in rollbacks)


def test_nothing_hangs(worlds):
    """`play` raises for a run that does not finish. One without servers must say why."""
    assert [world.silent_waits for world in worlds] == [0] * len(SEEDS)


class HonestLedger(Ledger):
    """For evaluations, so that it is the training batches that give the fault away."""

    may_settle = Ledger.may_settle


def check_all_seeds(mode):
    for seed in SEEDS:
        check_every_batch_once(play(seed, mode))


@pytest.mark.parametrize("mode", PACINGS)
def test_the_simulation_notices_when_deduplication_is_broken(mode, monkeypatch):
    monkeypatch.setattr(Ledger, "may_settle", lambda self, session, batches: True)
    monkeypatch.setattr("rainband_ps.decide.evaluation.Ledger", HonestLedger)
    with pytest.raises(AssertionError):
        check_all_seeds(mode)
