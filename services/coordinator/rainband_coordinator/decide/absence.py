"""When one run stops waiting for a node that the coordinator cannot hear.

Silence is not death. Such a node is *away*: it keeps its seat or its shard, since it may hold steps
that nobody else has. The run's other nodes are the witnesses of whether it is still at work.
"""

import math
from collections.abc import Mapping

from rainband_coordinator.decide.records import Concerns, Node, Run

PATIENCE_SECONDS = 90.0
"""Outlasts a cut of a minute, with the time that TCP then takes to try again."""
HEALING_SECONDS = 15.0
"""After a cut, the nodes come back within this of each other."""


class Absences:
    def __init__(self, run: Run) -> None:
        self._last_old_seat = run.last_seat
        """The newest at the time when a node went away. Later ones hold nothing yet."""
        self._returned_at = -math.inf
        self.is_healing = False
        """A node has just come back, so the rest are awaited a little longer."""

    def note_full_house(self, run: Run) -> None:
        self._last_old_seat = run.last_seat

    def note_return(self, now: float) -> None:
        self._returned_at = now

    def note_time(self, now: float) -> bool:
        """True if `is_healing` has changed."""
        was_healing, self.is_healing = self.is_healing, now < self._returned_at + HEALING_SECONDS
        return self.is_healing != was_healing

    def gives_up_worker(
        self, run: Run, node: Node, nodes: Mapping[str, Node], concerns: Concerns, now: float
    ) -> bool:
        if node.drained:
            return True
        is_heard = any(seat.node == node.id and n in concerns.heard for n, seat in run.away.items())
        if self.is_healing or is_heard or _is_awaited(node, now):
            return False
        is_dead = node.has_hung_up and any(nodes[first.node].connected for first in run.shards[:1])
        return is_dead or run.is_ending or any(not each.held for each in run.seats.values())

    def gives_up_server(
        self, run: Run, node: Node, nodes: Mapping[str, Node], can_move: bool, now: float
    ) -> bool:
        """`can_move` says that the servers that are up could take the run."""
        if node.drained:
            return True
        present = {n: nodes[s.node] for n, s in run.seats.items() if nodes[s.node].connected}
        [address] = [shard.address for shard in run.shards if shard.node == node.id]
        faults = [worker.links[address] for worker in present.values() if address in worker.links]
        is_reached, can_move = "" in faults, can_move and bool(present)
        if self.is_healing:
            return False
        if can_move and run.spec.mode.workers_step and not (is_reached and run.away):
            # It holds nothing. But the run must not leave most of its workers training elsewhere.
            here = sum(number <= self._last_old_seat for number in present)
            there = len(run.all_seats) - len(present)
            if here >= there or any(nodes[shard.node].connected for shard in run.shards):
                return True
        if is_reached or _is_awaited(node, now):
            return False
        return can_move or run.is_ending or (node.has_hung_up and bool(faults))


def _is_awaited(node: Node, now: float) -> bool:
    assert node.away_since is not None
    return not node.has_hung_up and now < node.away_since + PATIENCE_SECONDS
