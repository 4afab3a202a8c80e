"""The lead's calls to shard 0, which holds its files while the coordinator does not answer."""

from collections.abc import Callable, Iterator
from itertools import chain

from rainband.job.returned import Change
from rainband.rpc import changes
from rainband.security import Security
from rainband.trainer.link.first_shard import calling_shard_0
from rainband.v1 import shard_pb2 as pb
from rainband.v1.node_pb2 import WorkerAssignment


class Relay:
    def __init__(self, security: Security, assignment: Callable[[], WorkerAssignment]) -> None:
        self._security, self._assignment = security, assignment

    @property
    def generation(self) -> int:
        """Each has another shard 0, which starts with nothing."""
        return self._assignment().placement.generation

    def hold(self, change: Change) -> None:
        with calling_shard_0(self._assignment(), self._security) as (stub, hello):
            pieces = (pb.HoldRequest(piece=each) for each in changes.encode(change))
            stub.Hold(chain([pb.HoldRequest(hello=hello)], pieces))

    def held(self) -> Iterator[Change]:
        with calling_shard_0(self._assignment(), self._security) as (stub, hello):
            replies = stub.ReadHeld(pb.ReadHeldRequest(hello=hello))
            yield from changes.decode(each.piece for each in replies)
