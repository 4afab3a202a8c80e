"""What the nodes are given to prove that they work on a run, and to check that others do."""

from collections.abc import Sequence
from functools import lru_cache

from rainband.rpc import tokens
from rainband.v1.node_pb2 import AttachResponse
from rainband_coordinator.decide.records import Run
from rainband_coordinator.store.database.accounts import Machine

_NOT_JOINED = Machine("", 0.0)


def with_credentials(
    response: AttachResponse, cluster_token: str, machine: Machine | None
) -> AttachResponse:
    """A copy for one stream, whose machine may not be the one that the plan was made for."""
    machine, own = machine or _NOT_JOINED, AttachResponse()
    own.CopyFrom(response)
    identity = machine.name, machine.joined_at
    if own.HasField("work"):
        own.work.credential = tokens.for_run(cluster_token, own.work.run_id, *identity)
    for shard in own.shards:
        shard.credential = tokens.for_run(cluster_token, shard.run_id, *identity)
    return own


def admitted_to(run: Run, cluster_token: str, machines: Sequence[Machine]) -> tuple[bytes, ...]:
    """For its servers. Every machine that is not revoked is listed, seated or not, so that a
    server that is out of touch with the coordinator still knows a worker that comes back."""
    return _digests(cluster_token, run.id, run.generation, (_NOT_JOINED, *machines))


@lru_cache(maxsize=1024)
def _digests(
    token: str, run_id: str, generation: int, machines: tuple[Machine, ...]
) -> tuple[bytes, ...]:
    credentials = (tokens.for_run(token, run_id, each.name, each.joined_at) for each in machines)
    return tuple(tokens.digest(tokens.for_servers(each, generation)) for each in credentials)
