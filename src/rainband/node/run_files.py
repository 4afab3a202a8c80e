"""A node's transfers of one run's files, to and from the coordinator."""

import copy
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import grpc

from rainband.errors import RainbandError, UnreachableError
from rainband.job.returned import FOLDER, History, ReturnedFile
from rainband.rpc.address import Address
from rainband.rpc.channels import HEALTH_CHECK, await_reconnection, error_of, open_channel
from rainband.rpc.decode import copied
from rainband.security import Security
from rainband.v1 import node_pb2 as pb
from rainband.v1.node_pb2_grpc import NodeServiceStub

T = TypeVar("T")


class _Link:
    """A channel that follows the coordinator if that moves."""

    def __init__(self, coordinator: Callable[[], Address], security: Security) -> None:
        self._find, self._security = coordinator, security
        self._lock, self._is_closed = threading.Lock(), False
        self._open()

    def follow(self) -> None:
        """The old channel is left to the calls that are still failing on it."""
        with self._lock:
            if not self._is_closed and self._find() != self._address:
                self._open()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self.channel.close()

    def error(self, failure: grpc.RpcError) -> RainbandError:
        return error_of(failure, f"the coordinator at {self._address}")

    def _open(self) -> None:
        self._address = self._find()
        self.channel = open_channel(self._address, self._security)
        self.stub = NodeServiceStub(self.channel)


class RunFiles:
    """One run's files on the coordinator. Transfers wait out its absence until `abandoned`."""

    def __init__(
        self,
        coordinator: Callable[[], Address],
        security: Security,
        run_id: str,
        abandoned: Callable[[], bool],
    ) -> None:
        self._link = _Link(coordinator, security)
        self._run_id = run_id
        self._abandoned = abandoned
        self._under_way: set[object] = set()

    @property
    def is_transferring(self) -> bool:
        return bool(self._under_way)

    def close(self) -> None:
        self._link.close()

    def is_reachable(self, seconds: float) -> bool:
        """Whether the coordinator answers within that time."""
        self._link.follow()
        try:
            check: Any = self._link.channel.unary_unary(HEALTH_CHECK)
            check(b"", timeout=seconds, wait_for_ready=True)
        except grpc.RpcError as failure:
            return not isinstance(self._link.error(failure), UnreachableError)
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
        self._persist(lambda: self._link.stub.Upload(requests()))

    def read(self, file: str, offset: int | None = None, size: int = 0) -> bytes:
        """A range of the file, or all of it."""
        ranges = [] if offset is None else [pb.ByteRange(offset=offset, size=size)]
        request = pb.DownloadRequest(run_id=self._run_id, file=file, ranges=ranges)
        return self._persist(
            lambda: b"".join(each.data for each in self._link.stub.Download(request))
        )

    def read_into(self, file: str, targets: list[tuple[int, memoryview]]) -> None:
        """Fills each buffer from the offset that goes with it."""
        ranges = [pb.ByteRange(offset=offset, size=len(memory)) for offset, memory in targets]
        request = pb.DownloadRequest(run_id=self._run_id, file=file, ranges=ranges)

        def attempt() -> None:
            responses = self._link.stub.Download(request)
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
        reply = self._persist(lambda: self._link.stub.ListReturned(request))
        return list(map(_stored, reply.files))

    def fetch_returned(self, name: str, target: Path) -> None:
        request = pb.DownloadRequest(run_id=self._run_id, file=f"{FOLDER}/{name}")

        def attempt() -> None:
            with target.open("wb") as file:
                for response in self._link.stub.Download(request):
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

        reply = self._persist(lambda: self._link.stub.PutReturned(requests()))
        return _stored(reply.stored) if reply.HasField("stored") else None

    def remove_returned(self, name: str, history: History) -> None:
        request = pb.RemoveReturnedRequest(run_id=self._run_id, name=name, history=history)
        self._persist(lambda: self._link.stub.RemoveReturned(request))

    def _persist(self, attempt: Callable[[], T]) -> T:
        while True:
            self._link.follow()
            self._under_way.add(attempt)
            try:
                return attempt()
            except grpc.RpcError as failure:
                error = self._link.error(failure)
                if not isinstance(error, UnreachableError) or self._abandoned():
                    raise error from None
            finally:
                self._under_way.discard(attempt)
            await_reconnection(self._link.channel)


def _stored(message: pb.StoredFile) -> tuple[ReturnedFile, History]:
    return copied(ReturnedFile, message.file), dict(message.history)
