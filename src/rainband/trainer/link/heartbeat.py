"""Tells shard 0 that a trainer is alive, and whether it is waiting for its link.

Shard 0 cannot see the latter for itself: the bytes may be for another shard or for the coordinator,
and what it has sent may lie in buffers for a long time.
"""

import threading
from collections.abc import Callable
from contextlib import suppress

from rainband.errors import RainbandError
from rainband.security import Security
from rainband.trainer.link.first_shard import calling_shard_0
from rainband.v1 import shard_pb2 as pb
from rainband.v1.node_pb2 import WorkerAssignment

HEARTBEAT_SECONDS = 2.0
_CALL_SECONDS = 30.0


class Heartbeat:
    def __init__(self, security: Security, assignment: Callable[[], WorkerAssignment]) -> None:
        self._security, self._assignment = security, assignment
        self._stopped = threading.Event()

    def start(self, awaits_link: Callable[[], bool]) -> None:
        threading.Thread(target=self._run, args=(awaits_link,), daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self, awaits_link: Callable[[], bool]) -> None:
        while not self._stopped.wait(HEARTBEAT_SECONDS):
            with suppress(RainbandError):  # the session finds a dead link for itself
                self._beat(self._assignment(), awaits_link)

    def _beat(self, assignment: WorkerAssignment, awaits_link: Callable[[], bool]) -> None:
        """For as long as the placement and the connection last."""
        with calling_shard_0(assignment, self._security) as (stub, hello):
            while self._assignment().placement == assignment.placement:
                request = pb.HeartbeatRequest(hello=hello, awaits_link=awaits_link())
                stub.Heartbeat(request, timeout=_CALL_SECONDS)
                if self._stopped.wait(HEARTBEAT_SECONDS):
                    return
