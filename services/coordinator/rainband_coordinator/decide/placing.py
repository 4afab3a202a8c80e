"""Brings each run's shards in line with the servers that are up and can be reached."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

from rainband.job.reasons import Waiting
from rainband.text import listed
from rainband_coordinator.decide import generations
from rainband_coordinator.decide.absence import PATIENCE_SECONDS
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.memory import memory_needed
from rainband_coordinator.decide.records import Failure, Intent, Node, Run, ShardPlace
from rainband_coordinator.decide.scheduler import Refusal, choose_servers

_GATHER_SECONDS = 1.0
"""Servers that arrive within this of each other cost a run one move."""


class Placing:
    """One round of it. `servers` are those that can take a shard."""

    def __init__(
        self,
        lives: Sequence[Lifecycle],
        nodes: Mapping[str, Node],
        servers: Sequence[Node],
        server_came_at: float,
        now: float,
    ) -> None:
        self._lives, self._nodes, self._servers = lives, nodes, servers
        self._server_came_at, self._now = server_came_at, now

    def place(self, life: Lifecycle) -> None:
        run = life.run
        if run.shards:
            if why := self._why_place_anew(life):
                generations.place_anew(life, why)
            elif not run.intent and not all(self._nodes[s.node].takes_work for s in run.shards):
                life.halt(Intent.MOVE)
        if run.shards:
            if run.intent or not run.reason:  # a lack of workers is better explained from here
                run.reason = self._shard_reason(life)
        elif run.intent and not (life.workers_hold_state and self._may_find_servers(life)):
            life.end_generation()
        elif run.size is None:
            run.reason = run.reason or Waiting("waiting for its workers to reconnect")
        elif life.needs_checkpoint or self._now < life.shard_strikes.not_before:
            run.reason = "checking the last checkpoint"
        # After everything has restarted, old seats would have it settle for the first server back.
        elif any(worker.connected for worker in run.workers_among(self._nodes)):
            choice = self._choose_servers(life)
            if not isinstance(choice, Refusal):
                generations.place(life, choice)
            elif choice.too_large and not run.generation:
                life.fail(Failure(message=choice.reason))
            else:
                run.reason = choice.reason
                for other in self._lives if choice.is_crowded else ():
                    if other.run.shards and not other.run.seats:  # it may be waiting for ours
                        other.halt(Intent.MOVE)
        else:
            run.reason = run.reason or Waiting("waiting for its workers to reconnect")

    def can_place(self, life: Lifecycle) -> bool:
        return not isinstance(self._choose_servers(life), Refusal)

    def _choose_servers(self, life: Lifecycle) -> list[ShardPlace] | Refusal:
        """Among those that its nodes reach, if it fits there."""
        run, servers = life.run, self._servers
        assert run.size is not None
        hosts = {worker.host for worker in run.workers_among(self._nodes) if worker.connected}
        choose = partial(choose_servers, run.spec, run.size, load=self._load(run), hosts=hosts)
        choice = choose([server for server in servers if server.id not in life.reach.shunned])
        return choose(servers) if life.reach.shunned and isinstance(choice, Refusal) else choice

    def _may_find_servers(self, life: Lifecycle) -> bool:
        """To save what the workers hold, before the run is paused or ends."""
        run = life.run
        if run.gang or self.can_place(life):  # ranks need none to leave
            return True
        life.unplaced_at = self._now if life.unplaced_at is None else life.unplaced_at
        is_unsaved = run.saved is not None and run.progress.frontier > run.saved.progress.frontier
        is_any_away = any(not (node.is_worker or node.connected) for node in self._nodes.values())
        return (is_unsaved or is_any_away) and self._now < life.unplaced_at + PATIENCE_SECONDS

    def _why_place_anew(self, life: Lifecycle) -> str:
        run, shunned = life.run, life.reach.shunned
        if life.absences.is_healing:
            return ""
        unreached = [shard.name for shard in run.shards if shard.node in shunned]
        if unreached and (run.spec.mode.workers_step or not run.intent):
            choice = self._choose_servers(life)
            if not isinstance(choice, Refusal) and shunned.isdisjoint(s.node for s in choice):
                return f"moving off {listed(unreached)}, to servers that can be reached"
        return "more servers are up; spreading out over them" if self._could_spread(life) else ""

    def _could_spread(self, life: Lifecycle) -> bool:
        """Onto more servers, which costs only the step in hand where the workers keep the state."""
        run = life.run
        if run.intent or not run.spec.mode.workers_step or run.begun != run.generation:
            return False
        # One that is leaving may be handing the state in.
        steady = [
            worker.connected and worker.takes_work for worker in run.workers_among(self._nodes)
        ]
        if not (steady and all(steady) and len(run.staying) == len(run.all_seats)):
            return False
        choice = self._choose_servers(life)
        is_wider = not isinstance(choice, Refusal) and len(choice) > len(run.shards)
        return is_wider and self._now > self._server_came_at + _GATHER_SECONDS

    def _shard_reason(self, life: Lifecycle) -> str:
        for shard in life.run.shards:
            if not self._nodes[shard.node].connected:
                return Waiting(f"waiting for {shard.name} to reconnect")
        return life.shard_reason

    def _load(self, besides: Run) -> Counter[str]:
        load: Counter[str] = Counter()
        for run in (life.run for life in self._lives if life.run is not besides):
            for shard in run.shards:
                load[shard.node] += shard_memory(run)
        return load


def shard_memory(run: Run) -> int:
    return memory_needed(run.spec, run.size) // len(run.shards) if run.size else 0
