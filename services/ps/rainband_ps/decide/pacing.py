"""All that shard 0's decisions need to know about a mode."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from rainband.job.plan import Plan
from rainband_ps.decide.ledger import Ledger


@dataclass(frozen=True)
class Barrier:
    """Workers meet every `steps` steps, and the round's pushes become one update."""

    steps: int

    def next_round(self, plan: Plan, ledger: Ledger) -> range:
        return plan.batches_of(plan.step_of(ledger.frontier), self.steps)

    def is_update_due(self, ledger: Ledger, batches: range) -> bool:
        return ledger.frontier >= batches.stop

    def mark_upcoming(self, plan: Plan, ledger: Ledger, session: int, batches: range) -> None:
        """One batch from each coming step."""
        first, marked = plan.step_of(batches.stop), ledger.upcoming(session)
        for step in map(plan.batches_of, range(first, first + plan.spec.prefetch)):
            if not any(batch in step for batch in marked):
                for batch in islice(ledger.free(step), 1):
                    ledger.mark_upcoming(session, batch)

    def may_extend(self, other_work_waits: bool) -> bool:
        """Always, since the barrier will bring the worker to the other work."""
        return True

    def audience(self, session: int) -> int | None:
        """All workers hold one version, so one encoding of a pull serves them all."""
        return None


@dataclass(frozen=True)
class FreeRunning:
    """Nobody waits: the whole run is one round, and every push is an update."""

    def next_round(self, plan: Plan, ledger: Ledger) -> range:
        return range(plan.total_batches)

    def is_update_due(self, ledger: Ledger, batches: range) -> bool:
        return True

    def mark_upcoming(self, plan: Plan, ledger: Ledger, session: int, batches: range) -> None:
        wanted = max(plan.spec.prefetch - len(ledger.upcoming(session)), 0)
        for batch in list(islice(ledger.free(batches), wanted)):
            ledger.mark_upcoming(session, batch)

    def may_extend(self, other_work_waits: bool) -> bool:
        """A worker that always has its next lease would never come to ask for anything else."""
        return not other_work_waits

    def audience(self, session: int) -> int | None:
        """Each worker holds a version of its own."""
        return session


@dataclass(frozen=True)
class Pacing:
    rounds: Barrier | FreeRunning
    lease: int | None
    """The batches in a lease. With None, a round is shared out by the workers' speeds."""
    in_one_push: bool = False
    """With no `lease`: a worker gets all of its share of a round at once, or none of it."""
    all_or_nothing: bool = False
    """A push that is not finite skips its whole round."""
    measures_norm: bool = False
    """An update needs the norm of the gradient across all shards."""
    max_staleness: int | None = None
    max_exchanges: int | None = None
    """How many elastic exchanges may be under way at once."""


class ExchangeSlots:
    """The sessions that have read the centre for an exchange, and have yet to push."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._holders: set[int] = set()
        self._evicted: set[int] = set()
        self.returned = 0
        """A count, which tells those who wait when to ask again."""

    def take(self, session: int, is_live: Callable[[int], bool]) -> bool:
        """If none is free, a holder that is no longer live loses its own."""
        if self._limit is None:
            return True
        if len(self._holders) >= self._limit:
            self._evicted |= {holder for holder in self._holders if not is_live(holder)}
            self._holders -= self._evicted
        if len(self._holders) < self._limit:
            self._holders.add(session)
            self._evicted.discard(session)
        return session in self._holders

    def give_back(self, session: int) -> bool:
        """False if it has lost its slot, and so the centre has moved further than it allows for."""
        if session in self._holders:
            self._holders.remove(session)
            self.returned += 1
        was_evicted = session in self._evicted
        self._evicted.discard(session)
        return not was_evicted
