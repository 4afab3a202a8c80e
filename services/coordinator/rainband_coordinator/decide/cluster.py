"""The coordinator's decisions: which nodes are alive, and who works on what.

No sockets, files or clock: events come in with the time, and `reconcile` brings every run's
seats and shards in line with them.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from rainband.errors import ForbiddenError, NotFoundError
from rainband.job.reasons import Waiting
from rainband.text import abridged, listed
from rainband_coordinator.decide import first_worker, gangs, seating
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.placing import Placing, shard_memory
from rainband_coordinator.decide.reach import survey
from rainband_coordinator.decide.records import ACTIVE, Departure, Intent, Node, Run
from rainband_coordinator.decide.screening import screen, waiting_reason
from rainband_coordinator.decide.staffing import staff
from rainband_coordinator.decide.stopped_trials import EvaluationWaits

SILENCE_SECONDS = 6.0
"""A node that is frozen or cut off is away after this."""
RECONNECT_SECONDS = 1.5
"""A stream that breaks most likely means a death, so the wait is shorter."""
_SUMMING_RECONNECT_SECONDS = 0.25
"""For a server that only sums. Giving up on it too soon costs no more than the step in hand."""
RESTART_SECONDS = 10.0
"""How long a restarted coordinator waits for the nodes that it had."""
_STALL_SECONDS = 1.0
_HEAVY = 1 / 16
"""A shard that needs less of a server's memory is never blamed for that server's death."""


class Cluster:
    def __init__(self, runs: Iterable[Run], now: float) -> None:
        self.runs = {run.id: Lifecycle(run) for run in runs}
        """Oldest first. Those that are not active stay until they have been stored."""
        self.nodes: dict[str, Node] = {}
        self._evaluation_waits = EvaluationWaits()
        self._checked_at = self._server_came_at = now
        seats = (seat for life in self.runs.values() for seat in life.run.seats.values())
        self._let_go = {seat.node for seat in seats if seat.leaving}
        """Workers that were told to leave before a restart, and have not been heard from since."""
        for life in self.runs.values():
            workers = [place for seat in life.run.all_seats.values() for place in seat.places]
            for index, each in enumerate([*workers, *life.run.shards]):
                node = self.nodes[each.node] = Node(each.node, each.name, index < len(workers))
                node.machine, node.host = each.machine, each.host
                node.device, node.device_pool = each.device, each.device_pool
                node.is_remote, node.has_hung_up = each.is_remote, not each.is_remote
                node.connected, node.deadline = False, now + RESTART_SECONDS

    @property
    def active(self) -> list[Lifecycle]:
        return [life for life in self.runs.values() if life.run.state in ACTIVE]

    @property
    def servers(self) -> list[Node]:
        """Those that can take a shard."""
        return [n for n in self.nodes.values() if not n.is_worker and n.connected and n.takes_work]

    def find_node(self, reference: str) -> Node:
        """By name, or by id or the start of one."""
        nodes = [n for n in self.nodes.values() if n.connected or n.away_since is not None]
        matches = [node for node in nodes if node.name == reference]
        matches = matches or [node for node in nodes if node.id.startswith(reference)]
        if not (reference and matches):
            raise NotFoundError(f"there is no node {reference!r}")
        if len(matches) > 1:
            raise NotFoundError(f"{reference!r} stands for {len(matches)} nodes; give an id")
        return matches[0]

    def work(self) -> defaultdict[str, list[Run]]:
        """The runs that each node serves, by its id."""
        runs = defaultdict(list)
        for run in (life.run for life in self.active):
            for node in run.nodes:
                runs[node].append(run)
        return runs

    def suspensions_of(self, node: Node) -> list[Run]:
        """The runs that it is suspended for."""
        return [life.run for life in self.active if node.id in life.run.suspended]

    def attach(self, node: Node, now: float) -> None:
        for old in list(self.nodes.values()):
            if old.name == node.name and old.id != node.id and not old.connected:
                self._lose(old, now)  # its successor is here, so there is no point in waiting
        was_away = node.id in self.nodes and self.nodes[node.id].away_since is not None
        node.came_at, node.deadline = now, now + SILENCE_SECONDS
        self.nodes[node.id] = node
        for life in self.active:
            seating.welcome_back(life, node, was_away, now)
        self._let_go.discard(node.id)
        if not node.is_worker:
            self._server_came_at = now

    def check_newcomer(self, node: Node) -> None:
        """A machine may take the place of its own nodes only."""
        old = self.nodes.get(node.id)
        if old and (old.connected or old.machine) and node.machine not in ("", old.machine):
            raise ForbiddenError(f"the id {node.id[:40]} is that of another machine's node")

    def expel(self, machine: str, now: float) -> None:
        for node in [node for node in self.nodes.values() if node.machine == machine]:
            node.leaving = True  # so that no run is blamed for it
            self._lose(node, now)

    def is_attached(self, node: Node) -> bool:
        """False once it is away, or has opened a newer stream."""
        return self.nodes.get(node.id) is node and node.away_since is None

    def heard(self, node: Node, now: float) -> None:
        node.deadline = now + SILENCE_SECONDS

    def detach(self, node: Node, now: float) -> None:
        if not node.connected:
            return
        node.connected, node.has_hung_up = False, True
        only_sums = [run.spec.mode.workers_step for run in self.work()[node.id]]
        grace = RECONNECT_SECONDS
        if not node.is_worker and only_sums and all(only_sums):
            grace = _SUMMING_RECONNECT_SECONDS
        node.deadline = min(node.deadline, now + (0 if node.leaving else grace))

    def expire(self, now: float) -> bool:
        """To be called a few times a second. True if a node has gone."""
        stall, self._checked_at = now - self._checked_at, now
        if stall > _STALL_SECONDS:  # we were not listening, so their silence proves nothing
            for node in self.nodes.values():
                node.deadline += stall
                if node.away_since is not None:
                    node.away_since += stall
        gone = [n for n in self.nodes.values() if n.deadline <= now and n.away_since is None]
        for node in gone:
            is_dead = node.has_hung_up and (node.leaving or not node.is_remote)
            if is_dead or node.id in self._let_go:
                self._lose(node, now)
            else:
                # From here on, to drain it is to give it up.
                node.connected, node.away_since, node.drained = False, now, False
                for life in self.active:
                    seating.miss(life, node)
        return bool(gone)

    def reconcile(self, now: float) -> None:
        servers = self.servers
        for life in self.active:
            life.dirty |= life.absences.note_time(now)
            reach, life.reach = life.reach, survey(life.run, self.nodes, servers)
            if life.absences.is_healing:  # what the nodes say of their links may be out of date
                life.reach = replace(reach, cut_off=life.reach.cut_off)
            life.dirty |= reach.cut_off.keys() != life.reach.cut_off.keys()
        placing = Placing(self.active, self.nodes, servers, self._server_came_at, now)
        self._give_up_on_absent(placing, now)
        for life in self.active:
            if not life.run.gang:
                screen(life, self.nodes, now)
        self._stop_unevaluated(now)
        staff(self.active, self.nodes, now)
        for life in self.active:
            if life.run.gang:
                gangs.arrange(life, self.nodes, now)
            else:
                first_worker.choose(life)
                if not life.run.is_ending:
                    life.run.reason = life.run.reason or waiting_reason(life, self.nodes, now)
            if life.run.state in ACTIVE:
                placing.place(life)
            life.run.reason = self._link_reason(life) or life.run.reason

    def _give_up_on_absent(self, placing: Placing, now: float) -> None:
        absent = {key: node for key, node in self.nodes.items() if node.away_since is not None}
        for life in self.active:
            if not absent or absent.keys().isdisjoint(life.run.nodes):
                life.absences.note_all_present(life.run)
                continue
            can_move = bool(life.run.shards) and placing.can_place(life)
            for node in life.absences.given_up(life.run, self.nodes, life.concerns, can_move, now):
                seating.lose_node(life, node, life.run is self._heaviest_on(node), now)
        for key in absent.keys() - self.work().keys() if absent else ():
            self._lose(absent[key], now)

    def _stop_unevaluated(self, now: float) -> None:
        for run in self._evaluation_waits.overdue([life.run for life in self.active], now):
            life = self.runs[run.id]
            life.tell("notice", "no worker or server is free, so it stops without an evaluation")
            life.halt(Intent.STOP)

    def _heaviest_on(self, node: Node) -> Run | None:
        guests = [] if node.is_worker or node.leaving else self.work()[node.id]
        heavy = (run for run in guests if shard_memory(run) > _HEAVY * node.memory)
        return max(heavy, key=shard_memory, default=None)

    def _lose(self, node: Node, now: float) -> None:
        heaviest = self._heaviest_on(node)
        for life in self.active:
            for number, seat in list(life.run.seats.items()):
                if seat.node == node.id and node.id in self._let_go:
                    life.unseat(number, Departure.LEFT)
            seating.lose_node(life, node, life.run is heaviest, now)
        del self.nodes[node.id]

    def _link_reason(self, life: Lifecycle) -> str:
        """If too few of its workers are in touch."""
        run, cut_off = life.run, life.reach.cut_off
        is_short = not run.are_enough(run.seats.keys() - cut_off.keys())
        if run.state not in ACTIVE or not (is_short or life.concerns.is_stranded):
            return ""
        if seated := [number for number in cut_off if number in run.seats]:
            return Waiting(f"waiting for {run.seats[seated[0]].name}, which {cut_off[seated[0]]}")
        names = abridged(listed([seat.name for seat in run.away.values()]), 200) if run.away else ""
        return names and Waiting(f"waiting for {names} to reconnect")
