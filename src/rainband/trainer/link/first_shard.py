"""A trainer's calls to shard 0 that belong to no session, and so never queue behind a push."""

from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from rainband.errors import UnreachableError
from rainband.rpc import tokens
from rainband.rpc.address import Address
from rainband.rpc.channels import error_of, open_channel
from rainband.security import Security
from rainband.v1.node_pb2 import WorkerAssignment
from rainband.v1.shard_pb2 import Hello
from rainband.v1.shard_pb2_grpc import ShardServiceStub


@contextmanager
def calling_shard_0(
    assignment: WorkerAssignment, security: Security
) -> Iterator[tuple[ShardServiceStub, Hello]]:
    placement = assignment.placement
    if not placement.addresses:
        raise UnreachableError("the run has no server just now")
    hello = Hello(run_id=assignment.run_id, generation=placement.generation, seat=assignment.seat)
    address = Address.parse(placement.addresses[0])
    security = tokens.with_pass(security, assignment.credential, placement.generation)
    try:
        with open_channel(address, security) as channel:
            yield ShardServiceStub(channel), hello
    except grpc.RpcError as failure:
        raise error_of(failure, f"the server at {address}") from None
