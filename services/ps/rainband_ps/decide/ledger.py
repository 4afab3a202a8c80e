"""Which batches are settled, which are leased, and to whom."""

from collections.abc import Collection, Container, Iterable, Iterator
from itertools import chain, islice


class Ledger:
    """Batches 0 to `total`, each of which is settled exactly once.

    A lease is no claim: a batch may be leased to several sessions, and the first to settle it
    wins. Marking a batch as upcoming is weaker still. It tells a session what to load ahead, and
    anyone who finds nothing else may take the batch.
    """

    def __init__(self, total: int, frontier: int = 0, settled: Iterable[int] = ()) -> None:
        self.total = total
        self.frontier = frontier
        """Every batch below it is settled."""
        self.settled = set(settled)
        """The settled batches above the frontier."""
        self._held: dict[int, list[int]] = {}
        self._holders: dict[int, list[int]] = {}
        self._marked_for: dict[int, int] = {}
        self._upcoming: dict[int, dict[int, None]] = {}
        self._withheld: set[int] = set()
        self._cursor = frontier  # no batch below it is free

    @property
    def is_done(self) -> bool:
        return self.frontier >= self.total

    def is_settled(self, batch: int) -> bool:
        return batch < self.frontier or batch in self.settled

    def held(self, session: int) -> list[int]:
        """The session's leases that are still open."""
        return [batch for batch in self._held.get(session, ()) if not self.is_settled(batch)]

    def holders(self, batch: int) -> list[int]:
        return self._holders.get(batch, [])

    def upcoming(self, session: int) -> list[int]:
        return list(self._upcoming.get(session, ()))

    def may_settle(self, session: int, batches: list[int]) -> bool:
        """This is the de-duplication: a result counts only while all of its leases are open."""
        return len(set(batches)) == len(batches) and set(batches) <= set(self.held(session))

    def settle(self, batches: Iterable[int]) -> None:
        for batch in batches:
            self._unmark(batch)
            self._withheld.discard(batch)
            self.settled.add(batch)
        while self.frontier in self.settled:
            self.settled.remove(self.frontier)
            self.frontier += 1

    def reopen(self, batches: Collection[int]) -> None:
        """Takes back their settling, where what it promised can no longer come about."""
        first = min(batches, default=self.total)
        self.settled.update(range(first, self.frontier))
        self.settled.difference_update(batches)
        self.frontier, self._cursor = min(self.frontier, first), min(self._cursor, first)

    def lease(self, session: int, batches: Iterable[int]) -> None:
        for batch in batches:
            self._unmark(batch)
            self._held.setdefault(session, []).append(batch)
            self._holders.setdefault(batch, []).append(session)

    def withhold(self, batches: Iterable[int]) -> None:
        """They are never `free` again: whoever withholds them must see that they are leased."""
        self._withheld.update(batches)

    def mark_upcoming(self, session: int, batch: int) -> None:
        self._marked_for[batch] = session
        self._upcoming.setdefault(session, {})[batch] = None

    def release(self, session: int, only: Container[int] | None = None) -> bool:
        """Ends the session's leases. True if that left a batch for someone else to do."""
        freed = False
        for batch in self._held.pop(session, ()):
            if only is not None and batch not in only:
                self._held.setdefault(session, []).append(batch)
                continue
            self._holders[batch].remove(session)
            if not self._holders[batch]:
                del self._holders[batch]
                if not self.is_settled(batch):
                    self._cursor = min(self._cursor, batch)
                    freed = True
        return freed

    def forget(self, session: int) -> None:
        self.release(session)
        self.drop_upcoming(session)

    def drop_upcoming(self, session: int) -> None:
        for batch in self._upcoming.pop(session, ()):
            del self._marked_for[batch]
            self._cursor = min(self._cursor, batch)

    def free(self, within: range) -> Iterator[int]:
        """The batches that are not settled, leased, upcoming or withheld, in order."""
        while self._cursor < self.total and not self._is_free(self._cursor):
            self._cursor += 1
        return filter(self._is_free, range(max(within.start, self._cursor), within.stop))

    def has_free(self, within: range | None = None) -> bool:
        return next(self.free(range(self.total) if within is None else within), None) is not None

    def available(self, session: int, within: range, limit: int) -> list[int]:
        return list(islice(self.candidates(session, within), limit))

    def candidates(self, session: int, within: range) -> Iterator[int]:
        """What the session could be leased: its upcoming batches, free ones, and others'."""
        own = (batch for batch in self.upcoming(session) if batch in within)
        others = (b for b, owner in self._marked_for.items() if owner != session and b in within)
        return chain(own, self.free(within), others)

    def _is_free(self, batch: int) -> bool:
        is_taken = batch in self._holders or batch in self._marked_for or batch in self._withheld
        return not (is_taken or self.is_settled(batch))

    def _unmark(self, batch: int) -> None:
        if (session := self._marked_for.pop(batch, None)) is not None:
            del self._upcoming[session][batch]
