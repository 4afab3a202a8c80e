"""A node's side of its control stream to the coordinator, and of the file transfers."""

import copy
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import grpc
import structlog

from rainband.errors import AuthError, RainbandError, StateError, UnreachableError
from rainband.job.release import VERSION, release_conflict
from rainband.job.returned import FOLDER, History, ReturnedFile
from rainband.node.probes import Probes
from rainband.node.whereabouts import Whereabouts
from rainband.rpc.address import Address, host_towards
from rainband.rpc.channels import HEALTH_CHECK, await_reconnection, error_of, open_channel
from rainband.rpc.decode import copied
from rainband.security import Security
from rainband.v1 import node_pb2 as pb
from rainband.v1.control_pb2 import ROLE_SERVER, ROLE_WORKER, Node
from rainband.v1.node_pb2_grpc import NodeServiceStub

log = structlog.get_logger()
T = TypeVar("T")

_REPORT_SECONDS = {ROLE_WORKER: 1.5, ROLE_SERVER: 0.25}  # a server's reports carry the progress


class Attachment:
    """Keeps a node attached, whatever happens to the link or the coordinator.

    `report(first)` makes the next message; `first` is true on a new stream, when the ones
    before it may have been lost. `obey` gets each desired state.
    """

    def __init__(
        self,
        coordinator: Address,
        security: Security,
        node: Node,
        report: Callable[[bool], pb.AttachRequest],
        obey: Callable[[pb.AttachResponse], None],
        whereabouts: Whereabouts | None = None,
    ) -> None:
        self._peer = f"the coordinator at {coordinator}"
        self._open_channel = partial(open_channel, coordinator, security)
        self._channel = self._open_channel()
        self._whereabouts = whereabouts or Whereabouts(partial(host_towards, coordinator))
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
        while not self._closed.is_set():
            if self._whereabouts.update():  # a connection from the old address is dead
                self._channel.close()
                self._channel = self._open_channel()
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
                    self._probes.aim_at(response.probes)
                    self._obey(response)
            except grpc.RpcError as failure:
                error = error_of(failure, self._peer)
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


class RunFiles:
    """One run's files on the coordinator. Transfers wait out its absence until `abandoned`."""

    def __init__(
        self, coordinator: Address, security: Security, run_id: str, abandoned: Callable[[], bool]
    ) -> None:
        self._peer = f"the coordinator at {coordinator}"
        self._channel = open_channel(coordinator, security)
        self._stub = NodeServiceStub(self._channel)
        self._run_id = run_id
        self._abandoned = abandoned
        self._under_way: set[object] = set()

    @property
    def is_transferring(self) -> bool:
        return bool(self._under_way)

    def close(self) -> None:
        self._channel.close()

    def is_reachable(self, seconds: float) -> bool:
        """Whether the coordinator answers within that time."""
        try:
            check: Any = self._channel.unary_unary(HEALTH_CHECK)
            check(b"", timeout=seconds, wait_for_ready=True)
        except grpc.RpcError as failure:
            return not isinstance(error_of(failure, self._peer), UnreachableError)
        return True

    def impatient(self) -> "RunFiles":
        """The same, but for raising UnreachableError where this would wait."""
        other = copy.copy(self)
        other._abandoned = lambda: True
        return other

    def upload(self, header: pb.UploadHeader, chunks: Callable[[], Iterable[bytes]]) -> None:
        def requests() -> Iterator[pb.UploadRequest]:
            yield pb.UploadRequest(header=header)
            for chunk in chunks():
                yield pb.UploadRequest(data=chunk)
            yield pb.UploadRequest(end=True)

        header.run_id = self._run_id
        self._persist(lambda: self._stub.Upload(requests()))

    def read(self, file: str, offset: int | None = None, size: int = 0) -> bytes:
        """A range of the file, or all of it."""
        ranges = [] if offset is None else [pb.ByteRange(offset=offset, size=size)]
        request = pb.DownloadRequest(run_id=self._run_id, file=file, ranges=ranges)
        return self._persist(lambda: b"".join(each.data for each in self._stub.Download(request)))

    def read_into(self, file: str, targets: list[tuple[int, memoryview]]) -> None:
        """Fills each buffer from the offset that goes with it."""
        ranges = [pb.ByteRange(offset=offset, size=len(memory)) for offset, memory in targets]
        request = pb.DownloadRequest(run_id=self._run_id, file=file, ranges=ranges)

        def attempt() -> None:
            responses = self._stub.Download(request)
            data = memoryview(b"")
            for _, memory in targets:
                while memory:
                    if not data:
                        if (response := next(responses, None)) is None:
                            raise RainbandError(f"{file} is shorter than its header says")
                        data = memoryview(response.data)
                    count = min(len(data), len(memory))
                    memory[:count] = data[:count]
                    memory, data = memory[count:], data[count:]

        if targets:
            self._persist(attempt)

    def list_returned(self) -> list[tuple[ReturnedFile, History]]:
        request = pb.ListReturnedRequest(run_id=self._run_id)
        reply = self._persist(lambda: self._stub.ListReturned(request))
        return list(map(_stored, reply.files))

    def fetch_returned(self, name: str, target: Path) -> None:
        request = pb.DownloadRequest(run_id=self._run_id, file=f"{FOLDER}/{name}")

        def attempt() -> None:
            with target.open("wb") as file:
                for response in self._stub.Download(request):
                    file.write(response.data)

        self._persist(attempt)

    def put_returned(
        self, name: str, size: int, history: History, pieces: Callable[[], Iterable[bytes | str]]
    ) -> tuple[ReturnedFile, History] | None:
        """Gives what is stored now. `pieces` are the chunks, and then their SHA-256.

        Pieces that end without it withdraw the file, which raises StateError.
        """

        def requests() -> Iterator[pb.PutReturnedRequest]:
            header = pb.ReturnedHeader(run_id=self._run_id, name=name, size=size, history=history)
            yield pb.PutReturnedRequest(header=header)
            for piece in pieces():
                if isinstance(piece, str):
                    yield pb.PutReturnedRequest(sha256=piece)
                else:
                    yield pb.PutReturnedRequest(data=piece)

        reply = self._persist(lambda: self._stub.PutReturned(requests()))
        return _stored(reply.stored) if reply.HasField("stored") else None

    def remove_returned(self, name: str, history: History) -> None:
        request = pb.RemoveReturnedRequest(run_id=self._run_id, name=name, history=history)
        self._persist(lambda: self._stub.RemoveReturned(request))

    def _persist(self, attempt: Callable[[], T]) -> T:
        while True:
            self._under_way.add(attempt)
            try:
                return attempt()
            except grpc.RpcError as failure:
                error = error_of(failure, self._peer)
                if not isinstance(error, UnreachableError) or self._abandoned():
                    raise error from None
            finally:
                self._under_way.discard(attempt)
            await_reconnection(self._channel)


def _stored(message: pb.StoredFile) -> tuple[ReturnedFile, History]:
    return copied(ReturnedFile, message.file), dict(message.history)
