"""When one run stops waiting for a node that the coordinator cannot hear.

Silence is not death. Such a node is *away*: it keeps its seat or its shard, since it may hold steps
that nobody else has. The run's other nodes are the witnesses of whether it is still at work.
"""

import math
from collections.abc import Iterator, Mapping

from rainband_coordinator.decide.records import Concerns, Node, Run

PATIENCE_SECONDS = 90.0
"""Outlasts a cut of a minute, with the time that TCP then takes to try again."""
HEALING_SECONDS = 15.0
"""After a cut, the nodes come back within this of each other."""


class Absences:
    def __init__(self, run: Run) -> None:
        self._last_old_seat = run.last_seat
        """The newest at the time when a node went away. Later ones hold nothing yet."""
        self._returns: dict[str, float] = {}
        self._healed_at = -math.inf
        self.is_healing = False
        """A node has just come back, so the rest are awaited a little longer."""

    def note_all_present(self, run: Run) -> None:
        self._last_old_seat = run.last_seat

    def note_return(self, node: Node, now: float) -> None:
        """One that keeps coming and going must not keep the run waiting for the others."""
        if now > self._returns.get(node.id, -math.inf) + PATIENCE_SECONDS:
            self._returns[node.id], self._healed_at = now, now + HEALING_SECONDS

    def note_time(self, now: float) -> bool:
        """True if `is_healing` has changed."""
        was_healing, self.is_healing = self.is_healing, now < self._healed_at
        return self.is_healing != was_healing

    def given_up(
        self, run: Run, nodes: Mapping[str, Node], concerns: Concerns, can_move: bool, now: float
    ) -> list[Node]:
        """`can_move` says that the servers that are up could take the run."""
        away = [nodes[key] for key in run.nodes if nodes[key].away_since is not None]
        if self.is_healing:  # one that has hung up since was no part of that cut
            began = self._healed_at - HEALING_SECONDS
            away = [n for n in away if n.drained or (n.has_hung_up and (n.away_since or 0) > began)]
        # Connections that close on several machines at once were more likely reset on the way.
        is_a_kill = len({node.host for node in away if node.has_hung_up}) == 1
        overdue = {
            node.id
            for node in away
            if (node.has_hung_up and is_a_kill) or now >= (node.away_since or 0) + PATIENCE_SECONDS
        }
        lost = {
            *(node.id for node in away if node.drained),
            *self._servers_lost(run, nodes, overdue, can_move),
            *overdue.intersection(_workers_not_needed(run, concerns)),
            *_dead_in_groups(run, nodes, concerns),
        }
        return [node for node in away if node.id in lost]

    def _servers_lost(
        self, run: Run, nodes: Mapping[str, Node], overdue: set[str], can_move: bool
    ) -> Iterator[str]:
        present = {n: nodes[s.node] for n, s in run.seats.items() if nodes[s.node].connected}
        can_move = can_move and bool(present)
        # The run must not move, and leave most of its workers training with the old servers.
        here = sum(number <= self._last_old_seat for number in present)
        is_any_here = any(nodes[shard.node].connected for shard in run.shards)
        has_quorum = is_any_here or here >= len(run.all_seats) - len(present)
        for shard in (each for each in run.shards if nodes[each.node].away_since is not None):
            is_reached = any(worker.links.get(shard.address) == "" for worker in present.values())
            holds_nothing = run.spec.mode.workers_step and not (is_reached and run.away)
            is_dead = shard.node in overdue and not is_reached
            if (holds_nothing and can_move and has_quorum) or (
                is_dead and (can_move or run.is_ending)
            ):
                yield shard.node


def _dead_in_groups(run: Run, nodes: Mapping[str, Node], concerns: Concerns) -> Iterator[str]:
    """One that has hung up is not cut off if another worker of its machine is still heard.

    But a group that shard 0 hears has a trainer, which may hold the run's only state.
    """
    for number, seat in run.all_seats.items():
        members = [nodes[place.node] for place in seat.places]
        if any(member.connected for member in members):
            doubted = members[1:] if number in concerns.heard else members
            yield from (member.id for member in doubted if member.has_hung_up)


def _workers_not_needed(run: Run, concerns: Concerns) -> Iterator[str]:
    """One that shard 0 still hears is training. It goes only if the run's end waits for it."""
    has_others = bool(run.gang) or any(not seat.held for seat in run.seats.values())
    is_over = run.is_ending or 0 < run.progress.total_steps <= run.progress.steps
    is_held_here = not (
        run.spec.mode.workers_step and run.seats.keys().isdisjoint(concerns.seats_with_state)
    )
    heard = set(concerns.heard)
    for number, seat in run.away.items():
        if (is_over and is_held_here) if number in heard else (has_others or run.is_ending):
            yield seat.node
