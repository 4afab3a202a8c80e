"""Which servers a run's nodes can reach, and so whose fault it is when some cannot."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from rainband.text import abridged, listed
from rainband_coordinator.decide.records import Failure, Node, Run

_ALTERNATIVES = 3
"""How many more servers a worker tries, when it reaches none of those that it has tried."""


@dataclass(frozen=True)
class Reach:
    shunned: frozenset[str] = frozenset()
    """The ids of the servers that fewer of the run's nodes reach than reach some other."""
    suspended: Mapping[str, Failure] = field(default_factory=dict)
    """By id: those, and any that no worker reaches."""
    cut_off: Mapping[int, str] = field(default_factory=dict)
    """By seat: why its worker cannot reach one of the run's shards."""


def survey(run: Run, nodes: Mapping[str, Node], servers: Sequence[Node]) -> Reach:
    """`servers` are those that can take a shard."""
    workers = {n: nodes[seat.node] for n, seat in run.seats.items() if nodes[seat.node].connected}
    troubled = [worker for worker in workers.values() if any(worker.links.values())]
    if not (troubled or any(any(server.links.values()) for server in servers)):
        return Reach()
    misses = {s.id: {w.id for w in troubled if _misses(w, s)} for s in servers}
    # A worker must reach all of a run's shards, so those must all suit the same workers.
    fewest = min(misses.values(), key=lambda ids: (len(ids), sorted(ids)), default=set())
    usable = [server for server in servers if misses[server.id] == fewest]
    suspended = {}
    for server in servers:
        failing = [worker for worker in troubled if worker.links.get(server.address)]
        if failing and (misses[server.id] != fewest or len(failing) == len(workers)):
            names = abridged(listed([worker.name for worker in failing]), 200)
            message = f"from {names}: {failing[0].links[server.address]}"
            suspended[server.id] = Failure(message=message, node=server.name)
    for server in usable[::-1]:  # any two must be able to share a run
        if faults := [why for each in usable if (why := server.links.get(each.address))]:
            usable = [each for each in usable if each is not server] or usable
            suspended[server.id] = Failure(message=f"it {faults[0]}", node=server.name)
    cut_off = {
        number: fault
        for number, worker in workers.items()
        for shard in run.shards
        if (fault := worker.links.get(shard.address))
    }
    return Reach(frozenset(misses.keys() - {server.id for server in usable}), suspended, cut_off)


def probes(runs: Iterable[Run], nodes: Mapping[str, Node]) -> dict[str, list[str]]:
    """By node: the servers that it needs, and those that it could not reach, until it can."""
    known = dict.fromkeys(n.address for n in nodes.values() if not n.is_worker and n.connected)
    wanted: defaultdict[str, set[str]] = defaultdict(set)
    for run in runs:
        for seat in run.all_seats.values():
            wanted[seat.node].update(shard.address for shard in run.shards)
        for follower in run.shards[1:]:
            wanted[follower.node].add(run.shards[0].address)
    for node in nodes.values():
        if failed := {address for address, why in node.links.items() if why and address in known}:
            reached = (address for address, why in node.links.items() if not why)
            untried = (address for address in known if address not in node.links)
            others = [*islice(reached, 1)] or islice(untried, _ALTERNATIVES * node.is_worker)
            wanted[node.id].update(failed, known.keys() & others)
    return {node: sorted(addresses) for node, addresses in wanted.items() if addresses}


def _misses(worker: Node, server: Node) -> bool:
    """One that it has yet to try counts as reached, if it reaches any."""
    fault = worker.links.get(server.address)
    return all(worker.links.values()) if fault is None else bool(fault)
