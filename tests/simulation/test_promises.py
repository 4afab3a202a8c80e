"""Thousands of seeded schedules of faults against the deciding code, with a test per promise."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace

import pytest

from rainband_coordinator.decide.records import State
from rainband_ps.decide.evaluation import Evaluations
from rainband_ps.decide.ledger import Ledger
from rainband_ps.decide.pacing import Barrier, ExchangeSlots
from tests.simulation.world import EVAL_BATCHES, MODES, Hang, World

SEEDS = range(400)
FEWER_SEEDS = range(60)
LOSSES = ("kill_worker", "kill_server", "freeze", "hang_up", "coordinator", "pause")


@pytest.fixture(scope="module", autouse=True)
def short_leases():
    """So that rounds of a few batches go out in several leases, as long rounds do."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rainband_ps.decide.dispatcher.MAX_LEASE", 2)
        yield


def play(seed, mode, ending=None):
    world = World(seed, mode, ending)
    try:
        world.history, world.position = world.play(faults=seed % 12)
    except Exception as error:
        error.add_note(f"in World({seed}, {mode!r}, {ending!r})")
        raise
    return world


@pytest.fixture(scope="module", params=MODES)
def worlds(request):
    return [play(seed, request.param) for seed in SEEDS]


def fired_in(worlds):
    return sum((world.fired for world in worlds), Counter())


def applied_batches(world):
    pushes = [push for update in world.history for push in update]
    applied = Counter(batch for push in pushes for batch in push.batches)
    assert set(applied.values()) <= {1}, "a batch was applied twice"
    assert world.poisoned.isdisjoint(applied)
    return applied.keys()


def samples_in(world, batches):
    return sum(len(world.plan.positions(batch)) for batch in batches)


def check_every_batch_once(world):
    applied = applied_batches(world)
    assert world.run.state == State.COMPLETED
    assert len(applied) + world.position.skipped == world.plan.total_batches
    assert world.position.samples == samples_in(world, applied)
    assert bool(world.position.skipped) == (min(world.poisoned) < world.plan.total_batches)


def test_the_same_model(worlds):
    """At barriers, an update holds its round's batches, all computed on the update before it."""
    for world in worlds:
        plan, pacing = world.plan, world.pacing
        for version, update in enumerate(world.history):
            staleness = {version - seen for push in update for seen in push.based_on}
            if isinstance(pacing.rounds, Barrier):
                assert staleness == {0}
            elif pacing.max_staleness is not None:
                assert max(staleness) <= pacing.max_staleness
        if pacing.all_or_nothing:
            steps = [set(plan.batches_of(step)) for step in range(plan.total_steps)]
            updates = [{b for push in update for b in push.batches} for update in world.history]
            assert updates == [step for step in steps if world.poisoned.isdisjoint(step)]
        assert world.position.eval == {"id": (EVAL_BATCHES - 1) / 2}


def test_every_batch_once(worlds):
    for world in worlds:
        check_every_batch_once(world)


def test_any_process_may_die(worlds):
    fired = fired_in(worlds)
    for fault in ("kill_worker", "kill_server", "coordinator", "freeze", "hang_up", "retry"):
        assert fired[fault] >= 30, fired
    rollbacks = [rollback for world in worlds for rollback in world.rollbacks]
    assert sum(bool(newest) for newest, _ in rollbacks) >= 30
    assert all(restored == newest for newest, restored in rollbacks)


def test_nothing_hangs(worlds):
    """`play` raises for a run that does not finish. One without servers must say why."""
    assert [world.silent_waits for world in worlds] == [0] * len(SEEDS)


def test_each_way_of_extending_a_lease_is_played(worlds):
    fired, mode = fired_in(worlds), worlds[0].plan.mode.type
    assert (fired["more"] >= 30) == (mode == "averaging")
    assert (fired["keep_leases"] >= 30) == (mode == "elastic")


def most_exchanges_at_once():
    worlds = [play(seed, "elastic") for seed in FEWER_SEEDS]
    return max(world.most_exchanges for world in worlds), fired_in(worlds)["no_free_slot"]


def test_the_alphas_of_exchanges_under_way_add_up_to_one_at_most():
    most, refusals = most_exchanges_at_once()
    assert most == 1 / MODES["elastic"]["mode"]["alpha"]
    assert refusals >= 30


def test_the_simulation_notices_when_exchange_slots_are_broken(monkeypatch):
    monkeypatch.setattr(ExchangeSlots, "take", lambda self, session, live: True)
    assert most_exchanges_at_once()[0] > 1 / MODES["elastic"]["mode"]["alpha"]


@pytest.mark.parametrize("mode", MODES)
def test_a_stopped_run_counts_what_it_applied_and_evaluates_that(mode):
    worlds = [play(seed, mode, "stop") for seed in FEWER_SEEDS]
    for world in worlds:
        assert world.position.samples == samples_in(world, applied_batches(world))
    stopped = [world for world in worlds if world.run.state == State.STOPPED and world.history]
    assert len(stopped) >= 15
    assert fired_in(stopped)["loop_left"] >= 5
    # A run that loses its workers or a server while it stops does not wait to be evaluated.
    undisturbed = [w for w in stopped if w.fired.keys().isdisjoint(LOSSES)]
    assert len(undisturbed) >= 5
    for world in undisturbed:
        assert world.position.eval["updates"] == len(world.history)


@pytest.mark.parametrize("mode", MODES)
def test_early_stopping_ends_on_the_best_weights_and_reports_those(mode):
    worlds = [play(seed, mode, "early_stopping") for seed in FEWER_SEEDS]
    for world in worlds:
        position, loss = world.position, abs(len(world.history) - world.best_updates)
        applied_batches(world)
        assert world.run.state == State.COMPLETED
        assert position.reverted == (position.best_step != world.plan.total_steps)
        assert not world.leaders[-1].snapshots
        check_step_order(world)
        assert position.best == loss
        middle = (EVAL_BATCHES - 1) / 2
        assert position.eval == {"id": middle, "updates": len(world.history), "loss": loss}
    assert sum(world.run.progress.steps < world.plan.total_steps for world in worlds) >= 15
    assert sum(bool(world.rollbacks) for world in worlds) >= 10
    assert sum(len(world.leaders) == 1 for world in worlds) >= 10


def judged_plainly(world):
    """As a loop would that finished each evaluation of the first generation before going on."""
    best, since_best = None, 0
    for weights in world.leaders[0].evaluated:
        if best is None or world.score(weights, 0)["loss"] < world.score(best, 0)["loss"]:
            best, since_best = weights, 0
        elif (since_best := since_best + 1) == world.spec.early_stopping.patience:
            break
    return best


def check_step_order(world):
    if len(world.leaders) == 1:
        assert world.history == judged_plainly(world)
    for shard in world.leaders:
        steps = [point.step for point in shard.leader.run.tally.evaluations]
        assert steps == sorted(steps)


def test_a_deterministic_run_stops_early_at_the_same_step_whatever_dies():
    for seed in FEWER_SEEDS[::2]:
        world = play(seed, "deterministic", "early_stopping")
        calm = World(seed, "deterministic", "early_stopping")
        history, position = calm.play(faults=0)
        assert len(world.history) == len(history)
        assert replace(world.position, seconds=0) == replace(position, seconds=0)


def test_the_simulation_notices_when_evaluations_are_judged_as_they_finish(monkeypatch):
    in_order = Evaluations.score

    def as_they_finish(self, session, scores, outputs, now):
        in_order(self, session, scores, outputs, now)
        if (snapshot := scores[0].snapshot) in self.open and self.open[snapshot].ledger.is_done:
            self._judge(snapshot)
            self._start_final()

    monkeypatch.setattr(Evaluations, "score", as_they_finish)
    faultless = (play(12 * seed, "synchronous", "early_stopping") for seed in SEEDS)
    assert any(world.history != judged_plainly(world) for world in faultless)


class HonestLedger(Ledger):
    """For evaluations, so that it is the training batches that give the fault away."""

    may_settle = Ledger.may_settle


def check_all_seeds(mode):
    for seed in SEEDS:
        with suppress(Hang):
            check_every_batch_once(play(seed, mode))


@pytest.mark.parametrize("mode", MODES)
def test_the_simulation_notices_when_deduplication_is_broken(mode, monkeypatch):
    monkeypatch.setattr(Ledger, "may_settle", lambda self, session, batches: True)
    monkeypatch.setattr("rainband_ps.decide.evaluation.Ledger", HonestLedger)
    with pytest.raises(AssertionError, match="a batch was applied twice"):
        check_all_seeds(mode)
