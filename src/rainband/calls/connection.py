"""The client's link to a coordinator: deadlines, retries, and watches that outlast a break."""

import contextlib
import math
import queue
import threading
import time
import uuid
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

import grpc

from rainband.errors import RainbandError, StateError, UnreachableError
from rainband.records import Event
from rainband.rpc import channels, decode
from rainband.rpc.address import Address
from rainband.security import Security
from rainband.v1 import control_pb2
from rainband.v1.access_pb2_grpc import AccessServiceStub
from rainband.v1.control_pb2 import ListNodesRequest
from rainband.v1.control_pb2_grpc import ControlServiceStub
from rainband.v1.sweep_pb2_grpc import SweepServiceStub

T = TypeVar("T")

FIRST_CONTACT_SECONDS = 4.0
"""Enough for a coordinator started a moment ago, and soon enough for a mistyped address."""
CALL_SECONDS = 30.0
_SLOWEST_LINK = 100_000  # bytes a second
_COPY_SECONDS = 900.0
"""The coordinator may have to checkpoint another run, and copy its weights."""
_STALL_SECONDS = 4 * CALL_SECONDS
_SHORTEST_TRY = 0.1


class Connection:
    """`patience` is how long watches and transfers wait for a coordinator that has gone away."""

    def __init__(self, address: Address, security: Security, patience: float) -> None:
        security.find_token()  # a bad token file is reported now, and not from inside gRPC
        self.patience = patience
        self.answered = False
        self._peer = f"the coordinator at {address}"
        self._closed = False
        self._channel = channels.open_channel(address, security)
        self._stub = ControlServiceStub(self._channel)
        self._sweep_stub = SweepServiceStub(self._channel)
        self._access_stub = AccessServiceStub(self._channel)

    @property
    def access_stub(self) -> AccessServiceStub:
        self.check_open()
        return self._access_stub

    @property
    def sweep_stub(self) -> SweepServiceStub:
        self.check_open()
        return self._sweep_stub

    @property
    def stub(self) -> ControlServiceStub:
        self.check_open()
        return self._stub

    def check_open(self) -> None:
        if self._closed:
            raise StateError("this client is closed")

    def close(self) -> None:
        self._closed = True
        self._channel.close()

    def await_reconnection(self) -> None:
        channels.await_reconnection(self._channel)

    def error_of(self, error: grpc.RpcError) -> RainbandError:
        return channels.error_of(error, self._peer)

    def call(
        self, method: Callable[..., Any], request: object, done_if: type[Exception] | None = None
    ) -> Any:
        """A short call, repeated while the link fails.

        `done_if` is the error that a repeat gets if an earlier try did the job and only lost its
        reply. The result is then None.
        """
        seconds = CALL_SECONDS if self.answered else FIRST_CONTACT_SECONDS
        may_be_done = False

        def attempt() -> Any:
            nonlocal may_be_done
            try:
                return method(request, timeout=seconds)
            except grpc.RpcError as raw:
                if may_be_done and done_if and isinstance(self.error_of(raw), done_if):
                    return None
                may_be_done |= not channels.never_left(raw)
                raise

        return self.retry(attempt, min(seconds, self.patience), since=time.monotonic())

    def read(
        self, method: Callable[..., Any], request: object, within: float = math.inf
    ) -> list[Any]:
        """All of a stream, started again if it breaks."""
        self.make_contact()
        return self.retry(lambda: list(unless_stalled(method(request))), min(self.patience, within))

    def upload(
        self, method: Callable[..., Any], requests: Callable[[str], Iterator[Any]], size: int
    ) -> Any:
        """`requests` gets a key, the same for all attempts, so that a retry makes nothing twice."""
        self.make_contact()
        key, seconds = uuid.uuid4().hex, _COPY_SECONDS + size / _SLOWEST_LINK
        return self.retry(lambda: method(requests(key), timeout=seconds), self.patience)

    def retry(self, attempt: Callable[[], T], patience: float, since: float | None = None) -> T:
        """Repeats `attempt` while the link fails, for `patience` seconds from the first failure."""
        while True:
            try:
                result = attempt()
            except grpc.RpcError as raw:
                error = self.error_of(raw)
            else:
                self.answered = True
                return result
            since = since or time.monotonic()
            if not isinstance(error, UnreachableError) or time.monotonic() >= since + patience:
                raise error
            self.await_reconnection()
            self.check_open()

    def make_contact(self) -> None:
        """A transfer's deadline is too long a wait to learn of a wrong address."""
        if not self.answered:
            self.call(self.stub.ListNodes, ListNodesRequest())


def unless_stalled(stream: Any, seconds: float | None = None) -> Generator[Any, None, None]:
    """Reads a stream of unknown size, and cancels it if it falls silent."""
    alive: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def guard() -> None:
        try:
            while alive.get(timeout=seconds or _STALL_SECONDS):
                pass
        except queue.Empty:
            stream.cancel()

    threading.Thread(target=guard, daemon=True).start()
    try:
        for message in stream:
            alive.put(True)
            yield message
    finally:
        alive.put(False)
        stream.cancel()


def follow(
    connection: Connection, run_id: str, after: int, timeout: float | None
) -> Generator[Event, None, None]:
    """Ends with the run's final state, or raises `TimeoutError`."""
    deadline = None if timeout is None else time.monotonic() + timeout
    patience, lost_at = connection.patience, None
    while True:
        try:
            with contextlib.closing(_stream(connection, run_id, after, deadline)) as events:
                for event in events:
                    after, lost_at = event.sequence, None
                    yield event
            return
        except UnreachableError as error:
            fault = error
        connection.check_open()
        now = time.monotonic()
        if deadline is not None and now + _SHORTEST_TRY >= deadline:
            time.sleep(max(deadline - now, 0))
            raise TimeoutError
        if lost_at is None:
            lost_at = now
            text = f"lost the coordinator; waiting up to {patience:g} s for it to come back"
            yield Event("reconnecting", text, sequence=after, time=time.time())
        elif now - lost_at >= patience:
            raise UnreachableError(f"{fault} (gave up after {patience:g} s)")
        connection.await_reconnection()


def _stream(
    connection: Connection, run_id: str, after: int, deadline: float | None
) -> Generator[Event, None, None]:
    # Even with no time left, a run that is already over gets the chance to say so.
    timeout = None if deadline is None else max(deadline - time.monotonic(), _SHORTEST_TRY)
    request = control_pb2.WatchRunRequest(run=run_id, after=after)
    stream = connection.stub.WatchRun(request, timeout=timeout)
    at_rest = False
    try:
        for reply in stream:
            if reply.HasField("event"):
                after = reply.event.sequence
                yield decode.event(reply.event)
            elif reply.HasField("run"):
                run = decode.run_info(reply.run)
                at_rest = not run.is_active
                yield Event("progress", step=run.steps, sequence=after, time=time.time(), run=run)
    except grpc.RpcError as error:
        raise connection.error_of(error) from None
    finally:
        stream.cancel()
    if not at_rest:
        raise UnreachableError("the coordinator ended the watch before the run was over")
