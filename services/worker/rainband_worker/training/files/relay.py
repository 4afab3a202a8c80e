"""The lead's calls to shard 0, which holds its files while the coordinator does not answer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain

import grpc

from rainband.errors import UnreachableError
from rainband.job.returned import Change
from rainband.rpc import changes
from rainband.rpc.channels import error_of, open_channel
from rainband.security import Security
from rainband.v1 import shard_pb2 as pb
from rainband.v1.node_pb2 import WorkerAssignment
from rainband.v1.shard_pb2_grpc import ShardServiceStub


class Relay:
    def __init__(self, security: Security, assignment: Callable[[], WorkerAssignment]) -> None:
        self._security, self._assignment = security, assignment

    @property
    def generation(self) -> int:
        """Each has another shard 0, which starts with nothing."""
        return self._assignment().placement.generation

    def hold(self, change: Change) -> None:
        with self._calling() as (stub, hello):
            pieces = (pb.HoldRequest(piece=each) for each in changes.encode(change))
            stub.Hold(chain([pb.HoldRequest(hello=hello)], pieces))

    def held(self) -> Iterator[Change]:
        with self._calling() as (stub, hello):
            replies = stub.ReadHeld(pb.ReadHeldRequest(hello=hello))
            yield from changes.decode(each.piece for each in replies)

    @contextmanager
    def _calling(self) -> Iterator[tuple[ShardServiceStub, pb.Hello]]:
        assignment = self._assignment()
        placement = assignment.placement
        if not placement.addresses:
            raise UnreachableError("the run has no server just now")
        hello = pb.Hello(run_id=assignment.run_id, generation=placement.generation)
        security = self._security.for_run(assignment.credential)
        try:
            with open_channel(placement.addresses[0], security) as channel:
                yield ShardServiceStub(channel), hello
        except grpc.RpcError as failure:
            raise error_of(failure, f"the server at {placement.addresses[0]}") from None
