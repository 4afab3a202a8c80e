"""Batches that a replica has trained, and that some fragment has yet to carry to the centre."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from rainband.job.plan import Plan
from rainband.v1.shard_pb2 import BatchResult
from rainband_ps.decide.tally import samples_in


@dataclass
class _Lease:
    session: int
    results: Sequence[BatchResult]
    samples: int
    unsent: set[int]
    """The fragments in which only the replica has them."""
    unapplied: set[int] = field(default_factory=set)
    """Those in which they have been pushed, and wait for the outer step."""


class FragmentLedger:
    def __init__(self, plan: Plan, fragments: int) -> None:
        self._plan, self._fragments = plan, fragments
        self._leases: list[_Lease] = []
        self.waiting: set[int] = set()
        """The fragments that have a push for their next outer step."""

    def owners(self) -> set[int]:
        """The sessions whose replicas have something to push."""
        return {lease.session for lease in self._leases if lease.unsent}

    def push(
        self, session: int, results: Sequence[BatchResult], fragments: Collection[int]
    ) -> list[int]:
        """Gives, for every fragment, the samples that this push is the first to carry in it."""
        if results:
            count = sum(samples_in(self._plan, result) for result in results)
            self._leases.append(_Lease(session, results, count, set(range(self._fragments))))
        samples = [0] * self._fragments
        for lease in (lease for lease in self._leases if lease.session == session):
            for fragment in lease.unsent.intersection(fragments):
                samples[fragment] += lease.samples
                lease.unsent.remove(fragment)
                lease.unapplied.add(fragment)
                self.waiting.add(fragment)
        return samples

    def apply(self, fragments: Collection[int]) -> list[BatchResult]:
        """Those fragments have had their outer step. Gives the batches that this settles."""
        self.waiting.difference_update(fragments)
        for lease in self._leases:
            lease.unapplied.difference_update(fragments)
        arrived = [lease for lease in self._leases if not (lease.unsent or lease.unapplied)]
        self._leases = [lease for lease in self._leases if lease.unsent or lease.unapplied]
        return [result for lease in arrived for result in lease.results]

    def lose(self, session: int) -> list[int]:
        """Its replica is gone. Gives the batches that must be trained again."""
        lost = [lease for lease in self._leases if lease.session == session and lease.unsent]
        self._leases = [
            lease for lease in self._leases if lease.session != session or not lease.unsent
        ]
        return [result.batch for lease in lost for result in lease.results]
