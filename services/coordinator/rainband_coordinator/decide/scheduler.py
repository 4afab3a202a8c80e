"""How workers are shared among runs, and which servers hold a run's shards. Pure functions."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import groupby

from rainband.job.reasons import Waiting
from rainband.job.requirements import fixed_among, unmet
from rainband.spec import RunSpec, Synchronous
from rainband.spec.limits import MAX_SHARDS
from rainband.spec.modes import Side
from rainband_coordinator.decide.grouping import Grouping
from rainband_coordinator.decide.matching import Matching
from rainband_coordinator.decide.memory import memory_needed
from rainband_coordinator.decide.records import Node, Origin, Run, ShardPlace

BYTES_PER_SHARD = 8 << 20
"""Below this, another shard adds more latency than it takes off the transfer."""
_BYTES_PER_LINK = 256 << 10
"""The same, where shards only sum and are reached over a network."""


def has_device(worker: Node, spec: RunSpec) -> bool:
    return worker.has_gpu or not spec.gpus_per_worker


def lacks(worker: Node, run: Run) -> list[str]:
    if worker.admins_only and not run.is_trusted:
        return ["Landlock to confine a user's code (an admin can waive it with --allow-unconfined)"]
    if run.missing_secrets:
        return run.missing_secrets
    requires = run.spec.requires or []
    return unmet(
        fixed_among(requires) if worker.installs else requires, worker.packages, worker.python
    )


def suits(worker: Node, run: Run) -> bool:
    return has_device(worker, run.spec) and not lacks(worker, run)


def share_workers(
    runs: Sequence[Run],
    workers: int,
    gpus: int,
    options: Mapping[str, tuple[str, ...]] | None = None,
    groupings: Mapping[str, Grouping] | None = None,
) -> dict[str, int]:
    """Each run's due, of `workers` of which `gpus` have a GPU. `runs` come oldest first.

    Whichever user holds fewest makes the next claim. `options` are the workers that a run can use,
    for those runs that are to be held to them. `groupings` grow with the shares of their runs.
    """
    shares = {run.id: 0 for run in runs}
    pooled: Counter[str] = Counter()
    # Runs with the same options count as one claimant, which keeps a sweep's search short.
    alike: dict[tuple[str, ...], str] = {}
    claimants = {run: alike.setdefault(own, run) for run, own in (options or {}).items()}
    matching = Matching(options or {})

    def grant(run: Run, count: int) -> bool:
        nonlocal workers, gpus
        with_gpu = count if run.spec.gpus_per_worker else 0
        if count > workers or with_gpu > gpus or shares[run.id] + count > run.most_processes:
            return False
        if pooled[run.sweep_id] + count > run.pool_size:
            return False
        if run.id in claimants and not matching.grow(claimants[run.id], count):
            return False
        if groupings and run.id in groupings and not groupings[run.id].grow(matching, count):
            return False
        shares[run.id] += count
        pooled[run.sweep_id] += count
        workers, gpus = workers - count, gpus - with_gpu
        return True

    by_owner: defaultdict[str, list[Run]] = defaultdict(list)
    for run in runs:
        by_owner[run.owner].append(run)
    claims = [_claims(own, grant) for own in by_owner.values()]
    turns = [(0, age) for age in range(len(claims))]
    while turns:
        held, age = heapq.heappop(turns)
        if granted := next(claims[age], 0):
            heapq.heappush(turns, (held + granted, age))
    return shares


def _claims(runs: Sequence[Run], grant: Callable[[Run, int], bool]) -> Iterator[int]:
    """Makes one user's claims in their order, and gives the size of each that is granted.

    A priority is served in full before the next lower one. Within it, each run gets its minimum
    if that is still to be had, and then whichever has fewest gets the next worker or group.
    """
    ranked = sorted(runs, key=lambda run: -run.spec.priority)
    for _, equals in groupby(ranked, key=lambda run: run.spec.priority):
        admitted = []
        for run in equals:
            if grant(run, run.min_processes):
                admitted.append(run)
                yield run.min_processes
        growing = sorted((run.min_processes, age) for age, run in enumerate(admitted))
        while growing:
            share, age = heapq.heappop(growing)
            if grant(admitted[age], count := admitted[age].smallest_group):
                heapq.heappush(growing, (share + count, age))
                yield count


@dataclass(frozen=True)
class Refusal:
    reason: str
    too_large: bool = False
    is_crowded: bool = False
    """It would fit, but for other runs."""


def choose_side(
    spec: RunSpec,
    needs_workers: str,
    has_tables: bool,
    workers: Sequence[Node],
    servers: Sequence[Node],
) -> tuple[Side, str]:
    """Where the optimizer of a fully synchronous run goes, and why."""
    assert isinstance(spec.mode, Synchronous)
    if spec.mode.optimizer_on != "auto":
        return spec.mode.optimizer_on, "mode.optimizer_on says so"
    if needs_workers:
        return "workers", f"the model file {needs_workers}"
    if has_tables:
        return "servers", "the model has sparse tables"
    if spec.mode.deterministic:  # its bits must not depend on the cluster that it happens to get
        return "servers", "the run is deterministic, and its model file needs nothing else"
    if spec.gpus_per_worker != 0 and any(worker.has_gpu for worker in workers):
        return "workers", "they have GPUs"
    if len({node.host for node in (*workers, *servers)}) > 1:
        return "workers", "they reach the servers over a network"
    return "servers", "they share a host with workers that have no GPU"


def choose_servers(
    spec: RunSpec, origin: Origin, servers: Sequence[Node], load: Mapping[str, int], hosts: Set[str]
) -> list[ShardPlace] | Refusal:
    """`load` is the memory that other runs take, by server. `hosts` are those of its workers."""
    wanted = math.ceil(origin.model_bytes / BYTES_PER_SHARD)
    if not spec.mode.workers_step:
        return _least_loaded(spec, origin, servers, load, wanted)
    # A server on a host of its own has a link to itself. One beside a worker shares that worker's,
    # so it helps only while there are fewer of the others than hosts with workers.
    beside = [server for server in servers if server.host in hosts]
    apart = [server for server in servers if server.host not in hosts]
    if len(hosts) > 1 or not beside:
        wanted = min(math.ceil(origin.model_bytes / _BYTES_PER_LINK), 2 * len(hosts))
    enough = (
        beside if len(hosts) == 1 and beside else apart if len(apart) >= len(hosts) else servers
    )
    places = _least_loaded(spec, origin, enough, load, wanted, hosts)
    if isinstance(places, Refusal):
        return _least_loaded(spec, origin, servers, load, wanted)
    # BytePS's proportions, with which every link is busy for equally long (Jiang et al., 2020).
    own = {server.id for server in apart} & {place.node for place in places}
    for place in places if 0 < len(own) < len(places) else ():
        place.share = 2 * (len(hosts) - 1) if place.node in own else len(hosts) - len(own)
    return places


def _least_loaded(
    spec: RunSpec,
    origin: Origin,
    servers: Sequence[Node],
    load: Mapping[str, int],
    wanted: int,
    last_choice: Set[str] = frozenset(),
) -> list[ShardPlace] | Refusal:
    """As many as the run wants and there are, or more if it needs their memory."""
    if not servers:
        return Refusal(Waiting("waiting for a parameter server"))
    wanted, most = spec.shards or wanted, min(spec.shards or MAX_SHARDS, len(servers))
    by_load = sorted(servers, key=lambda s: (s.host in last_choice, load.get(s.id, 0), s.name))
    total = memory_needed(spec, origin)
    for count in range(max(min(wanted, most), 1), most + 1):
        large_enough = [s for s in by_load if (s.memory - load.get(s.id, 0)) * count >= total]
        if len(large_enough) >= count:
            return [ShardPlace(**s.place, address=s.address) for s in large_enough[:count]]
    sizes = sorted((server.memory for server in servers), reverse=True)[:most]
    if any(
        size * count >= total for count, size in enumerate(sizes, 1) if count >= min(wanted, most)
    ):
        reason = Waiting(
            f"waiting for {total / 1e9:,.1f} GB on the servers, which other runs are using"
        )
        return Refusal(reason, is_crowded=True)
    smallest = sizes[-1]
    return Refusal(
        f"the model does not fit: cut into {most}, a shard needs {total / most / 1e9:,.1f} GB "
        f"with {spec.workers} workers, and a server has {smallest / 1e9:,.1f} GB; "
        "add servers and raise shards",
        too_large=True,
    )
