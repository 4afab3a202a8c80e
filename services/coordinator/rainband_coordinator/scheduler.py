"""How workers are shared among runs, and which servers hold a run's shards. Pure functions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rainband.spec import RunSpec
from rainband_coordinator.records import Node, Origin, Run

BYTES_PER_SHARD = 8 << 20
"""Below this, another shard adds more latency than it takes off the transfer."""
_MAX_SHARDS = 64
_COPIES = 5
"""Of its slice that a server holds at the least, besides a push for each worker: the weights,
their mean, optimizer state, and a checkpoint of weights and state on its way out."""
_TABLE_COPIES = 2


def suits(worker: Node, spec: RunSpec) -> bool:
    return not spec.gpus_per_worker or worker.device.startswith("cuda")


def share_workers(runs: Sequence[Run], workers: Sequence[Node]) -> dict[str, int]:
    """Each run's due: its minimum, oldest run first, and then the rest in equal shares."""
    free = len(workers)
    shares, caps = {}, {}
    for run in runs:
        spec = run.spec
        caps[run.id] = min(spec.workers, sum(suits(worker, spec) for worker in workers))
        shares[run.id] = spec.min_workers if spec.min_workers <= min(free, caps[run.id]) else 0
        free -= shares[run.id]
    while free and (growing := [run for run, share in shares.items() if 0 < share < caps[run]]):
        shares[min(growing, key=shares.__getitem__)] += 1
        free -= 1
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
    most = min(spec.shards or _MAX_SHARDS, len(servers))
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
