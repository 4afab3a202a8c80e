"""How workers are shared among runs, and which servers hold a run's shards. Pure functions."""

import heapq
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from rainband.spec import RunSpec
from rainband.spec.limits import MAX_SHARDS
from rainband_coordinator.decide.records import Node, Origin, Run

BYTES_PER_SHARD = 8 << 20
"""Below this, another shard adds more latency than it takes off the transfer."""
_COPIES = 5
"""Of its slice that a server holds at the least, besides a push for each worker: the weights,
their mean, optimizer state, and a checkpoint of weights and state on its way out."""
_TABLE_COPIES = 2


def suits(worker: Node, spec: RunSpec) -> bool:
    return worker.has_gpu or not spec.gpus_per_worker


def share_workers(runs: Sequence[Run], workers: int, gpus: int) -> dict[str, int]:
    """Each run's due, of `workers` of which `gpus` have a GPU. `runs` come oldest first.

    A priority is served in full before the next lower one. Within it, each run gets its minimum
    if that is still to be had, and then whichever has fewest gets the next worker.
    """
    shares = {run.id: 0 for run in runs}
    pooled: Counter[str] = Counter()

    def grant(run: Run, count: int) -> bool:
        nonlocal workers, gpus
        with_gpu = count if run.spec.gpus_per_worker else 0
        if count > workers or with_gpu > gpus or shares[run.id] + count > run.most_workers:
            return False
        if pooled[run.sweep_id] + count > run.pool_size:
            return False
        shares[run.id] += count
        pooled[run.sweep_id] += count
        workers, gpus = workers - count, gpus - with_gpu
        return True

    ranked = sorted(runs, key=lambda run: -run.spec.priority)
    for _, equals in groupby(ranked, key=lambda run: run.spec.priority):
        admitted = [run for run in equals if grant(run, run.spec.min_workers)]
        growing = sorted((shares[run.id], age) for age, run in enumerate(admitted))
        while growing:
            share, age = heapq.heappop(growing)
            if grant(admitted[age], 1):
                heapq.heappush(growing, (share + 1, age))
    return shares


@dataclass(frozen=True)
class Refusal:
    reason: str
    too_large: bool = False


def choose_servers(
    spec: RunSpec, origin: Origin, servers: Sequence[Node], load: Mapping[str, int]
) -> list[Node] | Refusal:
    """The least loaded ones: as many as the run wants and there are, or more if it needs them."""
    if not servers:
        return Refusal("waiting for a parameter server")
    wanted = spec.shards or math.ceil(origin.model_bytes / BYTES_PER_SHARD)
    most = min(spec.shards or MAX_SHARDS, len(servers))
    by_load = sorted(servers, key=lambda server: (load.get(server.id, 0), server.name))
    total = origin.model_bytes * (_COPIES + spec.workers) + origin.table_bytes * _TABLE_COPIES
    for count in range(max(min(wanted, most), 1), most + 1):
        large_enough = [server for server in by_load if server.memory * count >= total]
        if len(large_enough) >= count:
            return large_enough[:count]
    smallest = sorted(server.memory for server in servers)[-most]
    return Refusal(
        f"the model does not fit: cut into {most}, a shard needs {total / most / 1e9:,.1f} GB "
        f"with {spec.workers} workers, and a server has {smallest / 1e9:,.1f} GB; "
        "add servers and raise shards",
        too_large=True,
    )
