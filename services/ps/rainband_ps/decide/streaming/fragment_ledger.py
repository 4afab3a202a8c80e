"""Batches that a replica has trained, and that some fragment has yet to carry to the centre."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from rainband.job.plan import Plan
from rainband_ps.decide.turns import BatchResult


@dataclass
class _Load:
    """The batches of one lease."""

    session: int
    results: Sequence[BatchResult]
    samples: int
    unsent: set[int]
    """The fragments in which only the replica has them."""
    unapplied: set[int] = field(default_factory=set)
    """Those in which they have been pushed, and wait for the outer step."""


class Cargo:
    def __init__(self, plan: Plan, fragments: int) -> None:
        self._plan, self._fragments = plan, fragments
        self._loads: list[_Load] = []
        self.waiting: set[int] = set()
        """The fragments that have a push for their next outer step."""

    def owners(self) -> set[int]:
        """The sessions whose replicas have something to push."""
        return {load.session for load in self._loads if load.unsent}

    def push(
        self, session: int, results: Sequence[BatchResult], fragments: Collection[int]
    ) -> list[int]:
        """Gives, for every fragment, the samples that this push is the first to carry in it."""
        if results:
            count = sum(result.samples_in(self._plan) for result in results)
            self._loads.append(_Load(session, results, count, set(range(self._fragments))))
        samples = [0] * self._fragments
        for load in (load for load in self._loads if load.session == session):
            for fragment in load.unsent.intersection(fragments):
                samples[fragment] += load.samples
                load.unsent.remove(fragment)
                load.unapplied.add(fragment)
                self.waiting.add(fragment)
        return samples

    def apply(self, fragments: Collection[int]) -> list[BatchResult]:
        """Those fragments have had their outer step. Gives the batches that this settles."""
        self.waiting.difference_update(fragments)
        for load in self._loads:
            load.unapplied.difference_update(fragments)
        arrived = [load for load in self._loads if not (load.unsent or load.unapplied)]
        self._loads = [load for load in self._loads if load.unsent or load.unapplied]
        return [result for load in arrived for result in load.results]

    def lose(self, session: int) -> list[int]:
        """Its replica is gone. Gives the batches that must be trained again."""
        lost = [load for load in self._loads if load.session == session and load.unsent]
        self._loads = [load for load in self._loads if load.session != session or not load.unsent]
        return [result.batch for load in lost for result in load.results]
