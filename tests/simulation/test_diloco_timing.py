"""Workers of a second a batch round the real `Leader`: do they stay in step, and stay busy?"""

from itertools import count

import pytest

from rainband.job.blueprint import Blueprint
from rainband.job.plan import Plan
from rainband.job.position import RunPosition
from rainband.spec import Diloco, RunSpec
from rainband_ps.decide.leader import Leader
from rainband_ps.decide.turns import BatchResult, Push, Turn, Verdict, Want
from tests.simulation.world import real_pacing

TICK, WORKERS, STEPS = 0.25, 4, 300


class Scene:
    def __init__(self, sync_freq=80, fragments=8, nan_once=None):
        mode = Diloco(sync_freq=sync_freq, fragments=fragments)
        plan = Plan(
            RunSpec(model="m.py", mode=mode, workers=WORKERS, batch_size=1), WORKERS * STEPS
        )
        self.leader = Leader(plan, real_pacing(plan), RunPosition(), 1, Blueprint(), 0.0)
        self.sequencer, self.nan_once, self.now = self.leader.sequencer, nan_once, 1.0
        self.trained = self.late = 0

    def play(self, *odd_ones):
        """Each has the keys of `_work`. Ordinary workers make up the number."""
        usual = WORKERS - sum("start" not in keys for keys in odd_ones)
        lives = [self._work(n, **keys) for n, keys in enumerate([{}] * usual + [*odd_ones], 1)]
        while self.sequencer.is_training:
            assert self.now < 3 * STEPS, self.leader.reason(self.now)
            for life in lives:
                next(life, None)
            self.leader.drain(self.now)
            self.now += TICK
        return self

    def _work(self, seat, start=0, end=1e9, cost=1.0):
        while self.now < start:
            yield
        session, sequences, landings = self.leader.open(seat, "", None, self.now), count(1), []
        yield
        work, following = (yield from self._turn(session, Turn(Want.WORK)))[1], None
        while not work.done:
            if work.batches and following is None:
                following = (yield from self._turn(session, Turn(Want.MORE)))[1]
            for _ in work.batches:
                for _ in range(round(cost / TICK)):
                    yield
                if self.now > end:
                    self.leader.close(session, self.now)
                    return
                self.trained += 1
                landings = [
                    (carry, steps + work.carry.steps_per_batch) for carry, steps in landings
                ]
                yield from self._land(session, landings, lambda c, steps: steps >= c.delay)
            pushed = set(work.carry.fragments)
            yield from self._land(session, landings, lambda c, _, f=pushed: f & {*c.fragments})
            landings.append((work.carry, 0))
            self.late += work.carry.round > 0 and self._has_closed(0, work.carry)
            diverged = self.nan_once in work.batches
            self.nan_once = None if diverged else self.nan_once
            goes_on = bool(following and following.batches) and not diverged
            push = Push(
                next(sequences),
                [BatchResult(batch) for batch in work.batches],
                diverged=diverged,
                keep_leases=goes_on,
                compute_seconds=cost * len(work.batches),
                fragments=work.carry.fragments,
            )
            turn = Turn(push=push, lease_ahead=True) if goes_on else Turn(Want.WORK, push)
            verdict, given = yield from self._turn(session, turn)
            landings = landings if verdict is Verdict.ACCEPTED else []
            work, following = (following, given) if goes_on else (given, None)

    def _land(self, session, landings, is_due):
        while any(is_due(*landing) for landing in landings):
            while not self._has_closed(session, landings[0][0]):
                yield
            del landings[0]

    def _has_closed(self, session, carry):
        return self.sequencer.has_closed(session, carry.round, self.now)

    def _turn(self, session, turn):
        verdict = self.leader.hand_in(session, turn, self.now)
        while not (answer := self.leader.answer(session, turn, self.now)):
            yield
        return verdict, answer.work


@pytest.mark.parametrize("odd_one", [{}, {"start": 103}, {"end": 101}, {"end": 108}], ids=str)
def test_nobody_misses_a_round_because_another_comes_or_goes(odd_one):
    assert Scene().play(odd_one).late == 0


@pytest.mark.parametrize("batch", [333, 400, 1150])
def test_a_second_opinion_costs_one_replica_and_few_late_pushes(batch):
    scene = Scene(nan_once=batch).play()
    assert scene.sequencer.tally.position.skipped == 0
    assert scene.trained <= WORKERS * STEPS + 80 + 20
    assert scene.late <= 4


def test_a_worker_at_a_third_of_the_speed_keeps_nobody_waiting():
    scene = Scene().play({"cost": 3.0})
    assert scene.trained == WORKERS * STEPS
    assert scene.now < 1.05 * WORKERS * STEPS / (3 + 1 / 3)


def test_an_idle_worker_takes_no_long_first_lease_for_a_hang():
    scene = Scene(sync_freq=500, fragments=1).play({"start": 5})
    assert scene.trained == WORKERS * STEPS
