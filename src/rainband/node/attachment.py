"""A node's side of its control stream to the coordinator."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import grpc
import structlog

from rainband.errors import AuthError, StateError
from rainband.job.release import VERSION, release_conflict
from rainband.node.head import Head
from rainband.node.probes import Probes
from rainband.node.whereabouts import Whereabouts
from rainband.rpc.address import host_towards
from rainband.rpc.channels import await_reconnection, error_of, open_channel
from rainband.security import Security
from rainband.v1 import node_pb2 as pb
from rainband.v1.control_pb2 import ROLE_SERVER, ROLE_WORKER, Node
from rainband.v1.node_pb2_grpc import NodeServiceStub

log = structlog.get_logger()

_REPORT_SECONDS = {ROLE_WORKER: 1.5, ROLE_SERVER: 0.25}  # a server's reports carry the progress
_SIGNPOST_SECONDS = 2.0


class Attachment:
    """Keeps a node attached, whatever happens to the link or the coordinator.

    `report(first)` makes the next message; `first` is true on a new stream, when the ones
    before it may have been lost. `obey` gets each desired state.
    """

    def __init__(
        self,
        head: Head,
        security: Security,
        node: Node,
        report: Callable[[bool], pb.AttachRequest],
        obey: Callable[[pb.AttachResponse], None],
        whereabouts: Whereabouts | None = None,
    ) -> None:
        self._head, self._security, self._address = head, security, head.address
        self._channel = open_channel(self._address, security)
        self._call: Any = None
        self._whereabouts = whereabouts or Whereabouts(lambda: host_towards(head.address))
        self._node = node
        self._report = report
        self._obey = obey
        self._probes = Probes(security, self.report_now)
        self.is_attached = False
        self._wake = threading.Event()
        self._closed = threading.Event()

    def report_now(self) -> None:
        self._wake.set()

    def close(self) -> None:
        """Sends one last report and ends the stream, which tells the coordinator we are gone."""
        self._closed.set()
        self._wake.set()
        # A coordinator that is frozen would never answer.
        timer = threading.Timer(2, self._channel.close)
        timer.daemon = True
        timer.start()

    def run(self) -> None:
        """Returns after `close`. Raises if the token is refused, or the releases differ."""
        complaint = None
        threading.Thread(target=self._follow_head, daemon=True).start()
        while not self._closed.is_set():
            # A connection from our old address is dead, and so is one to the coordinator's.
            if self._whereabouts.update() or self._address != self._head.address:
                self._channel.close()
                self._address = self._head.address
                self._channel = open_channel(self._address, self._security)
            ended = threading.Event()
            try:
                self._call = NodeServiceStub(self._channel).Attach(self._requests(ended))
                for count, response in enumerate(self._call):
                    if count == 0:
                        self._check_release(response.version)
                        complaint, self.is_attached = None, True
                        log.info("attached", node=self._node.name)
                        if self._whereabouts.is_outdated():  # it changed while we connected
                            self._call.cancel()
                    self._head.hear(response.signposts)
                    self._probes.aim_at(response.probes)
                    self._obey(response)
            except grpc.RpcError as failure:
                error = error_of(failure, f"the coordinator at {self._address}")
                if isinstance(error, AuthError):
                    raise error from None
                if str(error) != complaint and not self._closed.is_set():
                    complaint = str(error)
                    log.warning("not attached; trying again", reason=complaint)
            finally:
                self.is_attached = False
                ended.set()
            if not self._closed.is_set():
                await_reconnection(self._channel)

    def _follow_head(self) -> None:
        while not self._closed.wait(_SIGNPOST_SECONDS):
            if not self.is_attached and self._head.look():
                log.info("the coordinator has moved", address=str(self._head.address))
                if self._call:
                    self._call.cancel()

    def _check_release(self, coordinators: str) -> None:
        """Not every release's coordinator refuses a node of another."""
        if conflict := release_conflict(self._node.name, VERSION, coordinators):
            raise StateError(conflict)

    def _requests(self, ended: threading.Event) -> Iterator[pb.AttachRequest]:
        yield pb.AttachRequest(node=self._node)
        first = True
        while not ended.is_set():
            self._wake.clear()
            last = self._closed.is_set()
            report = self._report(first)
            report.links.update(self._probes.links)
            yield report
            if last:
                return
            first = False
            self._wake.wait(_REPORT_SECONDS[self._node.role])
            if not ended.is_set() and self._whereabouts.is_lost():
                self._call.cancel()
