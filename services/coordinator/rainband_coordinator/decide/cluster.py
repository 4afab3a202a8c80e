"""The coordinator's decisions: which nodes are alive, and who works on what.

No sockets, files or clock: events come in with the time, and `reconcile` brings every run's
seats and shards in line with them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

from rainband.errors import ForbiddenError, NotFoundError
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.records import ACTIVE, Failure, Intent, Node, Run, ShardPlace
from rainband_coordinator.decide.scheduler import Refusal, choose_servers
from rainband_coordinator.decide.scheduler.memory import memory_needed
from rainband_coordinator.decide.screening import choose_founder, screen, waiting_reason
from rainband_coordinator.decide.staffing import staff

SILENCE_SECONDS = 6.0
"""A node that is frozen or cut off is taken for dead after this."""
RECONNECT_SECONDS = 1.5
"""A stream that breaks most likely means a death, so the wait is shorter."""
_SUMMING_RECONNECT_SECONDS = 0.25
"""For a server that only sums. Giving up on it too soon costs no more than the step in hand."""
RESTART_SECONDS = 10.0
"""How long a restarted coordinator waits for the nodes that it had."""
_STALL_SECONDS = 1.0
_HEAVY = 1 / 16
"""A shard that needs less of a server's memory is never blamed for that server's death."""
_GATHER_SECONDS = 1.0
"""Servers that arrive within this of each other cost a run one move."""


class Cluster:
    def __init__(self, runs: Iterable[Run], now: float) -> None:
        self.runs = {run.id: Lifecycle(run) for run in runs}
        """Oldest first. Those that are not active stay until they have been stored."""
        self.nodes: dict[str, Node] = {}
        self._checked_at = self._server_came_at = now
        seats = (seat for life in self.runs.values() for seat in life.run.seats.values())
        self._let_go = {seat.node for seat in seats if seat.leaving}
        """Workers that were told to leave before a restart, and have not been heard from since."""
        for life in self.runs.values():
            held = [(seat.node, seat.name, True) for seat in life.run.seats.values()]
            held += [(shard.node, shard.name, False) for shard in life.run.shards]
            for node, name, is_worker in held:
                deadline = now + RESTART_SECONDS
                self.nodes[node] = Node(node, name, is_worker, connected=False, deadline=deadline)

    @property
    def active(self) -> list[Lifecycle]:
        return [life for life in self.runs.values() if life.run.state in ACTIVE]

    @property
    def servers(self) -> list[Node]:
        """Those that can take a shard."""
        return [n for n in self.nodes.values() if not n.is_worker and n.connected and n.takes_work]

    def workers_of(self, run: Run) -> list[Node]:
        return [self.nodes[seat.node] for seat in run.seats.values()]

    def find_node(self, reference: str) -> Node:
        """By name, or by id or the start of one."""
        nodes = [node for node in self.nodes.values() if node.connected]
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
            for node in [s.node for s in run.seats.values()] + [s.node for s in run.shards]:
                runs[node].append(run)
        return runs

    def benchings(self, node: Node) -> list[Run]:
        """The runs that it is benched for."""
        return [life.run for life in self.active if node.id in life.run.benched]

    def attach(self, node: Node, now: float) -> None:
        for old in list(self.nodes.values()):
            if old.name == node.name and old.id != node.id and not old.connected:
                self._lose(old, now)  # its successor is here, so there is no point in waiting
        node.deadline = now + SILENCE_SECONDS
        self.nodes[node.id] = node
        self._let_go.discard(node.id)
        if not node.is_worker:
            self._server_came_at = now

    def check_newcomer(self, node: Node) -> None:
        """A machine may take the place of its own nodes only."""
        old = self.nodes.get(node.id)
        if old and old.connected and node.machine not in ("", old.machine):
            raise ForbiddenError(f"the id {node.id[:40]} is that of another machine's node")

    def expel(self, machine: str, now: float) -> None:
        for node in [node for node in self.nodes.values() if node.machine == machine]:
            node.leaving = True  # so that no run is blamed for it
            self._lose(node, now)

    def is_attached(self, node: Node) -> bool:
        """False once it has been taken for dead, or has opened a newer stream."""
        return self.nodes.get(node.id) is node

    def heard(self, node: Node, now: float) -> None:
        node.deadline = now + SILENCE_SECONDS

    def detach(self, node: Node, now: float) -> None:
        node.connected = False
        only_sums = [run.spec.mode.workers_step for run in self.work()[node.id]]
        grace = RECONNECT_SECONDS
        if not node.is_worker and only_sums and all(only_sums):
            grace = _SUMMING_RECONNECT_SECONDS
        node.deadline = min(node.deadline, now + (0 if node.leaving else grace))

    def expire(self, now: float) -> bool:
        """To be called a few times a second. True if a node was lost."""
        stall, self._checked_at = now - self._checked_at, now
        if stall > _STALL_SECONDS:  # we were not listening, so their silence proves nothing
            for node in self.nodes.values():
                node.deadline += stall
        dead = [node for node in self.nodes.values() if node.deadline <= now]
        for node in dead:
            self._lose(node, now)
        return bool(dead)

    def reconcile(self, now: float) -> None:
        for life in self.active:
            screen(life, self.nodes, now)
        served = {life.run.sweep_id for life in self.active if life.run.seats and life.run.shards}
        for life in self.active:
            life.await_evaluation(life.run.sweep_id in served, now)
        staff(self.active, self.nodes, now)
        for life in self.active:
            choose_founder(life)
            if not life.run.is_ending:
                life.run.reason = life.run.reason or waiting_reason(life, now)
            self._place(life, now)

    def _lose(self, node: Node, now: float) -> None:
        guests = [] if node.is_worker or node.leaving else self.work()[node.id]
        heavy = (run for run in guests if _shard_memory(run) > _HEAVY * node.memory)
        heaviest = max(heavy, key=_shard_memory, default=None)
        for life in self.active:
            for number, seat in list(life.run.seats.items()):
                if seat.node == node.id and node.id in self._let_go:
                    life.unseat(number, "left")
            life.lose_node(node, life.run is heaviest, now)
        del self.nodes[node.id]

    def _place(self, life: Lifecycle, now: float) -> None:
        run = life.run
        if run.shards:
            if not run.intent and not all(self.nodes[s.node].takes_work for s in run.shards):
                life.halt(Intent.MOVE)
            elif self._could_spread(life, now):
                life.spread_out()
                self._place(life, now)
                return
            if run.intent or not run.reason:  # a lack of workers is better explained from here
                run.reason = self._shard_reason(life)
        elif run.intent and not (life.workers_hold_state and self._may_find_servers(run)):
            life.halt_unsaved()
        elif run.origin is None:
            run.reason = run.reason or "waiting for its workers to reconnect"
        elif run.restore is None or now < life.shard_strikes.not_before:
            run.reason = "checking the last checkpoint"
        # After everything has restarted, old seats would have it settle for the first server back.
        elif any(self.nodes[seat.node].connected for seat in run.seats.values()):
            choice = self._choose_servers(run)
            if not isinstance(choice, Refusal):
                life.place(choice)
            elif choice.too_large and not run.generation:
                life.fail(Failure(message=choice.reason))
            else:
                run.reason = choice.reason
                for other in self.active if choice.is_crowded else ():
                    if other.run.shards and not other.run.seats:  # it may be waiting for ours
                        other.halt(Intent.MOVE)
        else:
            run.reason = run.reason or "waiting for its workers to reconnect"

    def _choose_servers(self, run: Run) -> list[ShardPlace] | Refusal:
        assert run.origin is not None
        hosts = {worker.host for worker in self.workers_of(run) if worker.connected}
        return choose_servers(run.spec, run.origin, self.servers, self._load(besides=run), hosts)

    def _may_find_servers(self, run: Run) -> bool:
        is_any_away = any(not (node.is_worker or node.connected) for node in self.nodes.values())
        return is_any_away or not isinstance(self._choose_servers(run), Refusal)

    def _could_spread(self, life: Lifecycle, now: float) -> bool:
        """Onto more servers, which costs only the step in hand where the workers keep the state."""
        run = life.run
        if run.intent or not run.spec.mode.workers_step or run.begun != run.generation:
            return False
        # One that is leaving may be handing the state in.
        steady = [worker.connected and worker.takes_work for worker in self.workers_of(run)]
        if not (steady and all(steady) and len(run.staying) == len(run.seats)):
            return False
        choice = self._choose_servers(run)
        is_wider = not isinstance(choice, Refusal) and len(choice) > len(run.shards)
        return is_wider and now > self._server_came_at + _GATHER_SECONDS

    def _shard_reason(self, life: Lifecycle) -> str:
        for shard in life.run.shards:
            if not self.nodes[shard.node].connected:
                return f"waiting for {shard.name} to reconnect"
        return life.shard_reason

    def _load(self, besides: Run) -> Counter[str]:
        load: Counter[str] = Counter()
        for run in (life.run for life in self.active if life.run is not besides):
            for shard in run.shards:
                load[shard.node] += _shard_memory(run)
        return load


def _shard_memory(run: Run) -> int:
    return memory_needed(run.spec, run.origin) // len(run.shards) if run.origin else 0
