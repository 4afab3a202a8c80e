"""Shares out workers among claimants that can each use only some of them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

_WITHHELD = ""
"""The claimant of all such workers, which takes no other in exchange."""


class Matching:
    """A bipartite matching that grows by the shortest augmenting path, so that few workers move."""

    def __init__(self, options: Mapping[str, Sequence[str]]) -> None:
        """`options` are the workers that each claimant can use, in the order that it likes them."""
        self._options = {**options, _WITHHELD: ()}
        self._untried: dict[str, Iterator[str]] = {}
        self.owners: dict[str, str] = {}
        """By worker."""

    def grow(self, claimant: str, count: int) -> bool:
        """By all of `count`, or by none. Others may get different workers, but never fewer."""
        if count == 1:
            return self._add(claimant)
        before = dict(self.owners)
        if all(self._add(claimant) for _ in range(count)):
            return True
        self.owners, self._untried = before, {}
        return False

    def withhold(self, workers: Iterable[str], count: int) -> list[str]:
        """Takes out the first `count` of them that the claimants can do without, or none."""
        taken = []
        for worker in (worker for worker in workers if not self.is_withheld(worker)):
            owner, self.owners[worker] = self.owners.get(worker), _WITHHELD
            if owner and not self._add(owner):
                self.owners[worker] = owner
                continue
            taken.append(worker)
            if len(taken) == count:
                return taken
        self.release(taken)
        return []

    def is_withheld(self, worker: str) -> bool:
        return self.owners.get(worker) == _WITHHELD

    def release(self, workers: Iterable[str]) -> None:
        for worker in workers:
            del self.owners[worker]
            self._untried = {}

    def _add(self, claimant: str) -> bool:
        gives_up: dict[str, tuple[str, str]] = {}  # which worker, and to whom
        queue = [claimant]
        for taker in queue:
            untried = self._untried.setdefault(taker, iter(self._options[taker]))
            if free := next((worker for worker in untried if worker not in self.owners), None):
                self.owners[free], giver = taker, taker
                while giver != claimant:
                    worker, giver = gives_up[giver]
                    self.owners[worker] = giver
                return True
            for worker in self._options[taker]:
                if (owner := self.owners[worker]) != claimant and owner not in gives_up:
                    gives_up[owner] = worker, taker
                    queue.append(owner)
        return False
