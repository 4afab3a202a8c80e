"""Who gets which batches: by speed, with an eye to prefetching and to stragglers."""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from itertools import islice
from statistics import median_low

from rainband.job.plan import Plan
from rainband.v1.shard_pb2 import Work
from rainband_ps.decide.ledger import Ledger
from rainband_ps.decide.pacing import Pacing
from rainband_ps.decide.shares import share_by_speed

MAX_LEASE = 32
"""A long round goes out in leases of this size, so that it follows the workers' speeds."""
TAKEOVER_MARGIN = 1.5
"""A taker is busy until its copy is done, even if it loses, so it must expect a clear win."""
JITTER_SECONDS = 0.05
"""Being this late is the operating system's doing, and says nothing about the worker."""
_TAKEOVER_CANDIDATES = 8
_ALIKE = 1.5
"""Workers whose costs differ by less than this factor count as equal."""
_SECOND_CHANCE = 0.98
"""The cost of a worker that is too slow for a share falls by this each round, until it gets one."""


@dataclass
class _Worker:
    lanes: int = 1
    """How many batches it computes at once, as a group does."""
    samples: deque[float] = field(default_factory=lambda: deque(maxlen=3))
    pace: float | None = None
    """Seconds a batch, transfers included."""
    round_taken: range | None = None
    costs: deque[float] = field(default_factory=lambda: deque(maxlen=3))
    """Seconds a batch on one lane, transfers left out."""

    @property
    def cost(self) -> float:
        return median_low(self.costs) if self.costs else 0.0

    def padded(self, batches: int) -> int:
        """The most batches that would take it just as long."""
        return math.ceil(batches / self.lanes) * self.lanes


@dataclass(frozen=True)
class Grant:
    """A lease that a worker is busy with."""

    ledger: Ledger
    count: int
    since: float


class Dispatcher:
    def __init__(
        self, plan: Plan, pacing: Pacing, ledger: Ledger, is_overdue: Callable[[int, float], bool]
    ) -> None:
        self._is_overdue = is_overdue
        self._plan = plan
        self._pacing = pacing
        self._ledger = ledger
        self._workers: dict[int, _Worker] = {}
        self.grants: dict[int, Grant] = {}
        """By session, oldest first."""
        self._opened = range(0), 0.0
        """The latest round that was asked for, and since when."""

    def add(self, session: int, lanes: int = 1) -> None:
        self._workers[session] = _Worker(lanes)

    def remove(self, session: int) -> None:
        self.release(session)
        self._ledger.forget(session)
        del self._workers[session]

    def clock(self, session: int, now: float, compute_seconds: float = 0.0) -> None:
        """Notes that the session has got through its training lease."""
        grant = self.grants.get(session)
        if grant and grant.ledger is self._ledger:
            worker = self._workers[session]
            worker.samples.append(max(now - grant.since, 1e-6) / worker.padded(grant.count))
            worker.pace = median_low(worker.samples)
            if compute_seconds > 0:
                cost = compute_seconds / math.ceil(grant.count / worker.lanes)
                if len(worker.costs) == 1:  # a first batch, or a guess
                    worker.costs[0] = cost
                worker.costs.append(cost)

    def release(self, session: int) -> bool:
        """Ends the session's leases. True if that left work for someone else."""
        grant = self.grants.pop(session, None)
        return grant is not None and grant.ledger.release(session)

    def in_hand(self, session: int) -> int:
        """How many batches it has been given, and has yet to hand in."""
        grant = self.grants.get(session)
        return grant.count if grant else 0

    def patience(self, session: int) -> float:
        """How long an idle session should wait before it looks for a straggler again."""
        return max((self._workers[session].pace or 0) / 2, JITTER_SECONDS)

    def lease(
        self,
        session: int,
        window: range,
        now: float,
        *,
        again: bool = False,
        ready: Iterable[int] = (),
        shun: Collection[int] = (),
    ) -> Work | None:
        """Training batches from the open round. `again` adds to what the session holds.

        With `in_one_push`, the round is shared with the sessions that are `ready`. The session
        takes over none of the batches that it must `shun`.
        """
        more, size = False, self._pacing.lease and self._pacing.lease * self._workers[session].lanes
        if size is not None:
            batches = self._ledger.available(session, window, size)
        elif self._pacing.in_one_push:
            batches = self._whole_share(session, window, ready, now)
        else:
            batches, more = self._share(session, window, again)
        if not batches and not again:
            batches = self._take_over(session, self._ledger, now, size)
            batches = [batch for batch in batches if batch not in shun]
        if not batches:
            return None
        batches.sort()
        self._grant(session, self._ledger, batches, now)
        self._pacing.rounds.mark_upcoming(self._plan, self._ledger, session, window)
        return Work(
            train=Work.Train(batches=batches, upcoming=self._ledger.upcoming(session), more=more)
        )

    def lease_these(self, session: int, batches: list[int], now: float) -> Work:
        self._grant(session, self._ledger, batches, now)
        return Work(train=Work.Train(batches=batches, upcoming=self._ledger.upcoming(session)))

    def lease_evaluation(
        self, session: int, ledger: Ledger, window: range, now: float
    ) -> list[int]:
        # Each worker that takes part pulls the snapshot, which a batch or two would not repay.
        lanes = sum(worker.lanes for worker in self._workers.values())
        count = (
            min(max(math.ceil(len(window) / lanes), 4), MAX_LEASE) * self._workers[session].lanes
        )
        batches = ledger.available(session, window, count)
        batches = batches or self._take_over(session, ledger, now, count)
        if batches:
            self._grant(session, ledger, batches, now)
        return batches

    def _grant(self, session: int, ledger: Ledger, batches: list[int], now: float) -> None:
        ledger.lease(session, batches)
        self.grants.pop(session, None)
        self.grants[session] = Grant(ledger, len(batches), now)

    def _share(self, session: int, window: range, again: bool) -> tuple[list[int], bool]:
        """The session's part of what is left, so that all reach the barrier together."""
        worker = self._workers[session]
        rivals = {s: w for s, w in self._workers.items() if again or w.round_taken != window}
        rivals, worker.round_taken = {session: worker} | rivals, window
        known = [w.pace * w.lanes for w in rivals.values() if w.pace]
        usual = median_low(known) if known else 1.0
        paces = {s: w.pace or usual / w.lanes for s, w in rivals.items()}
        left, share, most = [], 0, MAX_LEASE * worker.lanes
        for batch, taker in share_by_speed(self._ledger.candidates(session, window), paces):
            left.append(batch)
            share += taker == session
            if share > most:
                break
        count = min(max(round(share / worker.lanes), 1) * worker.lanes, most, len(left))
        # Spread over the round's steps, so that every replica sees the same schedule.
        own = [batch for batch in left[:count] if batch in self._ledger.upcoming(session)]
        rest, needed = left[len(own) :], count - len(own)
        spread = [rest[index * len(rest) // needed] for index in range(needed)]
        return own + spread, again or share > most

    def _whole_share(
        self, session: int, window: range, ready: Iterable[int], now: float
    ) -> list[int]:
        """What would fall to the session, if each batch went to whoever could end it first."""
        if self._opened[0] != window:
            self._opened = window, now
        worker, left = self._workers[session], self._ledger.available(session, window, len(window))
        costs = {session: 1.0}  # as multiples of its own
        for other in ready:
            if other != session and other not in self.grants:
                cost = self._workers[other].cost / worker.cost if worker.cost else 0.0
                costs[other] = 1.0 if not cost or 1 / _ALIKE < cost < _ALIKE else cost
        lanes = {each: self._workers[each].lanes for each in costs}
        count = sum(taker == session for _, taker in share_by_speed(left, costs, lanes=lanes))
        if not count and worker.costs and worker.round_taken != window:
            worker.costs = deque([worker.cost * _SECOND_CHANCE], maxlen=3)
        worker.round_taken = window
        if now - self._opened[1] > worker.cost + JITTER_SECONDS:  # the faster ones have not come
            count = max(count, worker.lanes)
        return left[:count]

    def _take_over(self, session: int, ledger: Ledger, now: float, limit: int | None) -> list[int]:
        """A straggler's batches, if this session can expect to finish them well before it."""
        for holder, grant in islice(self.grants.items(), _TAKEOVER_CANDIDATES):
            batches = ledger.held(holder)[:limit] if grant.ledger is ledger else []
            if batches and all(self._is_overdue(h, now) for h in ledger.holders(batches[0])):
                return batches
            pace = self._workers[session].pace or self._workers[holder].pace
            if batches and pace:
                left = min(self._time_left(h, pace, now) for h in ledger.holders(batches[0]))
                if left > TAKEOVER_MARGIN * pace * self._workers[session].padded(len(batches)):
                    return batches
        return []

    def _time_left(self, holder: int, usual_pace: float, now: float) -> float:
        """Until it is due. One that is overdue is expected to take as long again."""
        grant, worker = self.grants[holder], self._workers[holder]
        due = grant.since + (worker.pace or usual_pace) * worker.padded(grant.count)
        return max(due - now, now - due - JITTER_SECONDS)
