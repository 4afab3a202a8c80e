"""Workers of a second a batch round the real `Leader`: do they stay in step, and stay busy?"""

from itertools import count

import pytest

from rainband.job.blueprint import Blueprint
from rainband.job.plan import Plan
from rainband.job.position import RunPosition
from rainband.spec import Diloco, RunSpec
from rainband.tensors import wire
from rainband.v1 import shard_pb2 as pb
from rainband_ps.decide import assembly
from rainband_ps.decide.leader import Held, Idle
from rainband_ps.decide.run import Run
from tests.simulation.nodes import is_last, results
from tests.simulation.world import real_pacing

TICK, WORKERS, STEPS = 0.25, 4, 300


class Scene:
    def __init__(self, sync_freq=80, fragments=8, nan_once=None):
        mode = Diloco(sync_freq=sync_freq, fragments=fragments)
        plan = Plan(
            RunSpec(model="m.py", mode=mode, workers=WORKERS, batch_size=1), WORKERS * STEPS
        )
        self.run = Run(plan, real_pacing(plan), Blueprint(), RunPosition(), 0.0)
        self.leader = assembly.with_state_on_servers(self.run, 1, 0.0)
        self.nan_once, self.now = nan_once, 1.0
        self.trained = self.late = 0

    def play(self, *odd_ones):
        """Each has the keys of `_work`. Ordinary workers make up the number."""
        usual = WORKERS - sum("start" not in keys for keys in odd_ones)
        lives = [self._work(n, **keys) for n, keys in enumerate([{}] * usual + [*odd_ones], 1)]
        while self.leader.phases.is_training:
            assert self.now < 3 * STEPS, self.leader.reason(self.now)
            for life in lives:
                next(life, None)
            self.leader.drain(self.now)
            self.now += TICK
        return self

    def _work(self, seat, start=0, end=1e9, cost=1.0):
        while self.now < start:
            yield
        session, sequences, landings = self.leader.open(pb.Hello(seat=seat), self.now), count(1), []
        yield
        work, following = (yield from self._turn(session, pb.Turn(want=pb.WANT_WORK)))[1], None
        while not is_last(work):
            if work.train.batches and following is None:
                following = (yield from self._turn(session, pb.Turn(want=pb.WANT_MORE)))[1]
            for _ in work.train.batches:
                for _ in range(round(cost / TICK)):
                    yield
                if self.now > end:
                    self.leader.close(session, self.now)
                    return
                self.trained += 1
                landings = [
                    (carry, steps + work.train.carry.steps_per_batch) for carry, steps in landings
                ]
                yield from self._land(session, landings, lambda c, steps: steps >= c.delay)
            pushed = set(work.train.carry.fragments)
            yield from self._land(session, landings, lambda c, _, f=pushed: f & {*c.fragments})
            landings.append((work.train.carry, 0))
            self.late += work.train.carry.round > 0 and self._has_closed(0, work.train.carry)
            diverged = self.nan_once in work.train.batches
            self.nan_once = None if diverged else self.nan_once
            goes_on = bool(following and following.train.batches) and not diverged
            push = pb.Push(
                sequence=next(sequences),
                batches=results(work.train.batches),
                diverged=diverged,
                keep_leases=goes_on,
                compute_seconds=cost * len(work.train.batches),
                parts=[pb.Part(name=wire.fragment(wire.CHANGE, each)) for each in pushed],
            )
            turn = (
                pb.Turn(push=push, lease_ahead=True)
                if goes_on
                else pb.Turn(want=pb.WANT_WORK, push=push)
            )
            verdict, given = yield from self._turn(session, turn)
            landings = landings if verdict == pb.VERDICT_ACCEPTED else []
            work, following = (following, given) if goes_on else (given, None)

    def _land(self, session, landings, is_due):
        while any(is_due(*landing) for landing in landings):
            while not self._has_closed(session, landings[0][0]):
                yield
            del landings[0]

    def _has_closed(self, session, carry):
        return self.leader.rounds.has_closed(session, carry.round, self.now)

    def _turn(self, session, turn):
        for event in self.leader.turn(session, turn, b"", lambda: self.now):
            if isinstance(event, Held | Idle):
                yield
        return event.verdict, event.work


@pytest.mark.parametrize("odd_one", [{}, {"start": 103}, {"end": 101}, {"end": 108}], ids=str)
def test_nobody_misses_a_round_because_another_comes_or_goes(odd_one):
    assert Scene().play(odd_one).late == 0


@pytest.mark.parametrize("batch", [333, 400, 1150])
def test_a_second_opinion_costs_one_replica_and_few_late_pushes(batch):
    scene = Scene(nan_once=batch).play()
    assert scene.run.tally.position.skipped == 0
    assert scene.trained <= WORKERS * STEPS + 80 + 20
    assert scene.late <= 4


def test_a_worker_at_a_third_of_the_speed_keeps_nobody_waiting():
    scene = Scene().play({"cost": 3.0})
    assert scene.trained == WORKERS * STEPS
    assert scene.now < 1.05 * WORKERS * STEPS / (3 + 1 / 3)


def test_an_idle_worker_takes_no_long_first_lease_for_a_hang():
    scene = Scene(sync_freq=500, fragments=1).play({"start": 5})
    assert scene.trained == WORKERS * STEPS
