"""Tells shard 0 when a trainer is waiting for its link, so that it is not taken to hang.

Shard 0 cannot see that for itself: the bytes may be for another shard or for the coordinator, and
what it has sent may lie in buffers for a long time.
"""

import threading
from collections.abc import Callable
from contextlib import suppress

import grpc

from rainband.rpc.channels import open_channel
from rainband.security import Security
from rainband.v1 import shard_pb2 as pb
from rainband.v1.node_pb2 import WorkerAssignment
from rainband.v1.shard_pb2_grpc import ShardServiceStub

EXCUSE_SECONDS = 2.0
_CALL_SECONDS = 30.0


class Excuses:
    """They have a connection of their own, so that they do not queue behind a push."""

    def __init__(self, security: Security, assignment: Callable[[], WorkerAssignment]) -> None:
        self._security, self._assignment = security, assignment
        self._stopped = threading.Event()

    def start(self, awaits_link: Callable[[], bool]) -> None:
        threading.Thread(target=self._run, args=(awaits_link,), daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self, awaits_link: Callable[[], bool]) -> None:
        while not self._stopped.wait(EXCUSE_SECONDS):
            assignment = self._assignment()
            if assignment.placement.addresses and awaits_link():
                self._excuse_in(assignment, awaits_link)

    def _excuse_in(self, assignment: WorkerAssignment, awaits_link: Callable[[], bool]) -> None:
        """For as long as its generation lasts."""
        placement = assignment.placement
        hello = pb.Hello(
            run_id=assignment.run_id, generation=placement.generation, seat=assignment.seat
        )
        security = self._security.for_run(assignment.credential)
        with open_channel(placement.addresses[0], security) as channel:
            while self._assignment().placement.generation == placement.generation:
                if awaits_link():
                    # The session finds a dead link.
                    with suppress(grpc.RpcError):
                        request = pb.ExcuseRequest(hello=hello)
                        ShardServiceStub(channel).Excuse(request, timeout=_CALL_SECONDS)
                if self._stopped.wait(EXCUSE_SECONDS):
                    return
