"""Shares batches among workers of different speeds, so that all of them finish together."""

import heapq
from collections.abc import Iterable, Iterator, Mapping


def share_by_speed(
    batches: Iterable[int],
    costs: Mapping[int, float],
    free_at: Mapping[int, float] | None = None,
    lanes: Mapping[int, int] | None = None,
) -> Iterator[tuple[int, int]]:
    """Gives each batch, with the session that can finish it first.

    By session, `costs` are the seconds that a batch takes, and `free_at` is when it can begin. A
    tie goes to the one that comes first in `costs`. One with several `lanes` computes that many
    batches at once, and so gets them in a row.
    """
    ends = [
        ((free_at[session] if free_at else 0.0) + cost, rank, session)
        for rank, (session, cost) in enumerate(costs.items())
        for _ in range(lanes[session] if lanes else 1)
    ]
    heapq.heapify(ends)
    for batch in batches:
        end, rank, session = ends[0]
        yield batch, session
        heapq.heapreplace(ends, (end + costs[session], rank, session))
