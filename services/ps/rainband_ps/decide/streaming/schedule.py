"""The schedule of `diloco`: who trains which batches, and when a fragment's outer step is due.

A round is the steps from one fragment's turn to the next one's. Its batches are shared so that all
workers end together. Nobody waits there: each already holds its share of the next round.
"""

import math
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import islice
from statistics import median_low

from rainband.job.plan import Plan
from rainband.spec.limits import MAX_PERIOD
from rainband.v1.shard_pb2 import Carry, Push, Work
from rainband_ps.decide.ledger import Ledger
from rainband_ps.decide.shares import share_by_speed
from rainband_ps.decide.streaming.tuner import Tuner

LEAST_GRACE_SECONDS = 2.0


@dataclass
class _Round:
    number: int
    fragments: list[int]
    steps: int
    awaited: set[int] = field(default_factory=set)
    first_answer: float | None = None


@dataclass
class _Share:
    round: _Round
    batches: list[int]
    fragments: list[int]


@dataclass
class _Worker:
    lanes: int
    """How many batches it trains at once, as a group does."""
    reserved: deque[_Share] = field(default_factory=deque)
    leased: deque[_Share] = field(default_factory=deque)
    missed: set[int] = field(default_factory=set)
    """The fragments of the rounds in which it had no share."""
    last_round: int = 0
    costs: deque[float] = field(default_factory=lambda: deque(maxlen=3))
    """Seconds for a batch on each lane."""
    spent: float | None = None
    """Seconds of computing, on a scale on which workers that are in step have the same."""
    is_away: bool = False
    """It is late, or has other work. Rounds go on without it until it is back."""
    is_tardy: bool = False
    """It missed its last round, perhaps for a slow link, so the next does not wait for it."""

    @property
    def in_hand(self) -> int:
        return sum(len(share.batches) for share in (*self.reserved, *self.leased))

    def turns(self, batches: int) -> int:
        return math.ceil(batches / self.lanes)


class Schedule:
    def __init__(self, plan: Plan, ledger: Ledger, tuner: Tuner, fragments: int) -> None:
        self._plan, self._ledger, self._tuner = plan, ledger, tuner
        self._all = list(range(fragments))
        self._workers: dict[int, _Worker] = {}
        self.open: deque[_Round] = deque()
        self.closed = 0
        """Rounds are numbered from 1, and close in order."""
        self._lengths: deque[float] = deque(maxlen=3)
        self._began_at = 0.0
        """The oldest open round."""
        self.step_seconds: float | None = None

    @property
    def opened(self) -> int:
        return self.closed + len(self.open)

    def add(self, session: int, lanes: int = 1) -> None:
        self._workers[session] = _Worker(lanes)

    def remove(self, session: int, now: float) -> None:
        self.go_on_without(session, now)
        del self._workers[session]

    def go_on_without(self, session: int, now: float, keeps_leases: bool = False) -> None:
        """No round waits for it any more, and the shares that it has not begun are freed."""
        worker = self._workers[session]
        worker.is_away, worker.spent = True, None
        worker.missed.update(*(share.fragments for share in worker.reserved))
        worker.reserved.clear()
        while worker.leased and not keeps_leases:
            self._answer(worker.leased.popleft().round, session, now)
        self._ledger.drop_upcoming(session)
        for each in self.open:
            each.awaited.discard(session)

    def busy(self) -> set[int]:
        """The sessions that have a share."""
        return {session for session, worker in self._workers.items() if worker.in_hand}

    def under_way(self, session: int) -> int:
        """The batches that it is to hand in next."""
        leased = self._workers[session].leased
        return len(leased[0].batches) if leased else 0

    def lease(
        self, session: int, window: range, owners: Collection[int], now: float, ahead: bool
    ) -> Work.Train | None:
        """Its next share. One of no batches makes the `owners` of unsent batches push them."""
        worker = self._workers[session]
        worker.is_away = False
        while worker.leased and not ahead:
            self._answer(worker.leased.popleft().round, session, now)
        while worker.reserved and not (ahead or worker.reserved[0].batches or session in owners):
            self._answer(worker.reserved.popleft().round, session, now)
        has_work = self._ledger.has_free(window)
        if not worker.reserved and (has_work or (session in owners and not ahead)):
            if not (has_work and self.open and worker.last_round < self.open[-1].number):
                self._open(window, owners, now)
            # One that has no share is new or very slow, so the round does not wait for it.
            free = islice(self._ledger.free(window), worker.lanes)
            if not worker.reserved and (spare := list(free)):
                self._reserve(session, self.open[-1], spare)
        if not worker.reserved or (ahead and not worker.reserved[0].batches):
            return None
        worker.leased.append(share := worker.reserved.popleft())
        pace = share.round.steps / max(len(share.batches), 1)
        carry = Carry(
            fragments=share.fragments,
            round=share.round.number,
            steps_per_batch=pace,
            delay=self._tuner.delay,
        )
        return Work.Train(batches=share.batches, carry=carry)

    def lease_apart(self, session: int, batches: list[int], now: float) -> Work.Train:
        """Batches of no round, for a second opinion."""
        self.go_on_without(session, now)
        self._workers[session].leased.append(_Share(_Round(0, self._all, 1), batches, self._all))
        return Work.Train(batches=batches, carry=Carry(fragments=self._all, steps_per_batch=1.0))

    def hand_in(self, session: int, push: Push, now: float) -> None:
        worker = self._workers[session]
        if push.batches and push.compute_seconds > 0:
            worker.costs.append(push.compute_seconds / worker.turns(len(push.batches)))
            if worker.spent is not None:
                worker.spent += push.compute_seconds
            if self.step_seconds is None:
                self._measure_step()
        if push.HasField("transfer"):
            self._tuner.hear(push.transfer)
        if worker.leased:
            within = worker.leased.popleft().round
            worker.is_tardy = 0 < within.number <= self.closed
            self._answer(within, session, now)

    def due(self, now: float) -> Iterator[list[int]]:
        """Closes the rounds that are over, and gives the fragments of each."""
        while self.open and (not self.open[0].awaited or self._is_out_of_grace(now)):
            oldest = self.open.popleft()
            for session in oldest.awaited:
                self.go_on_without(session, now, keeps_leases=True)
            if not oldest.awaited:
                self._lengths.append(now - self._began_at)
            self.closed, self._began_at = oldest.number, now
            yield oldest.fragments

    def _is_out_of_grace(self, now: float) -> bool:
        """Whether those who are still awaited are about a round late.

        A newcomer answers long before the others can, so an answer alone starts no clock.
        """
        answers = [each.first_answer for each in self.open if each.first_answer is not None]
        expected = self.open[0].steps * (self.step_seconds or 0)
        grace = max(median_low(self._lengths or [0]), expected, LEAST_GRACE_SECONDS)
        return bool(answers) and now > max(min(answers), self._began_at + expected) + grace

    def _open(self, window: range, owners: Collection[int], now: float) -> None:
        self._began_at = self._began_at if self.open else now
        if step_seconds := self._measure_step():
            self._tuner.adapt(step_seconds, now)
        fragments, steps = self._tuner.next_round()
        quota = min(steps * self._plan.batches_per_step, MAX_PERIOD)  # one worker may get all
        free = list(islice(self._ledger.free(window), quota + 1))
        is_last = len(free) <= quota
        new = _Round(self.opened + 1, self._all if is_last else fragments, steps)
        self.open.append(new)
        for worker in self._workers.values():
            worker.missed.update(new.fragments)
        for session, batches in self._share(free[:quota]).items():
            if not is_last and len(batches) > (lanes := self._workers[session].lanes):
                del batches[len(batches) // lanes * lanes :]  # the rest would leave lanes idle
            if batches or (is_last and (session in owners or self._workers[session].in_hand)):
                self._reserve(session, new, batches)
                new.awaited.add(session)
        punctual = {session for session in new.awaited if not self._workers[session].is_tardy}
        if punctual and not is_last:
            new.awaited = punctual

    def _share(self, batches: list[int]) -> dict[int, list[int]]:
        """Each batch goes to whoever can end it first, which spreads a share over the steps."""
        costs = self._costs()
        workers = {session: self._workers[session] for session in costs}
        for session in [s for s, worker in workers.items() if worker.is_tardy and worker.reserved]:
            workers.pop(session).spent = None
        busy = {s: worker.turns(worker.in_hand) * costs[s] for s, worker in workers.items()}
        level = min(
            (w.spent + busy[s] for s, w in workers.items() if w.spent is not None), default=0
        )
        free_at = {}
        for session, worker in workers.items():
            worker.spent = level - busy[session] if worker.spent is None else worker.spent
            free_at[session] = worker.spent + busy[session]
        shares: dict[int, list[int]] = {session: [] for session in workers}
        lanes = {session: worker.lanes for session, worker in workers.items()}
        for batch, session in share_by_speed(
            batches, {s: costs[s] for s in workers}, free_at, lanes
        ):
            shares[session].append(batch)
        return shares

    def _reserve(self, session: int, within: _Round, batches: list[int]) -> None:
        worker = self._workers[session]
        for batch in batches:
            self._ledger.mark_upcoming(session, batch)
        fragments = sorted(worker.missed.union(within.fragments))
        worker.reserved.append(_Share(within, batches, fragments))
        worker.missed, worker.last_round = set(), within.number

    def _answer(self, within: _Round, session: int, now: float) -> None:
        """It may now be waiting for the round, whether or not the round was waiting for it."""
        within.awaited.discard(session)
        within.first_answer = within.first_answer or now

    def _costs(self) -> dict[int, float]:
        """Seconds a turn, of the workers that take part."""
        known = {s: median_low(w.costs) for s, w in self._workers.items() if w.costs}
        usual = median_low(known.values()) if known else 1.0
        return {s: known.get(s, usual) for s, w in self._workers.items() if not w.is_away}

    def _measure_step(self) -> float | None:
        speed = sum(self._workers[s].lanes / cost for s, cost in self._costs().items())
        if speed and any(worker.costs for worker in self._workers.values()):
            self.step_seconds = self._plan.batches_per_step / speed
        return self.step_seconds
