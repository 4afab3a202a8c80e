"""The client's link to a coordinator: deadlines, retries, and errors in our own terms."""

import queue
import threading
import time
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import grpc

from rainband import net
from rainband.address import Address
from rainband.errors import RainbandError, StateError, UnreachableError
from rainband.security import Security
from rainband.v1.control_pb2_grpc import ControlServiceStub

T = TypeVar("T")

FIRST_CONTACT_SECONDS = 4.0
"""Enough for a coordinator started a moment ago, and soon enough for a mistyped address."""
CALL_SECONDS = 30.0
RETRY_SECONDS = 0.1
_SLOWEST_LINK = 100_000  # bytes a second


def transfer_seconds(size: int) -> float:
    """A deadline that only a stalled transfer misses."""
    return 2 * CALL_SECONDS + size / _SLOWEST_LINK


class Connection:
    """`patience` is how long watches and transfers wait for a coordinator that has gone away."""

    def __init__(self, address: Address, security: Security, patience: float) -> None:
        security.find_token()  # a bad token file is reported now, and not from inside gRPC
        self.patience = patience
        self.answered = False
        self._peer = f"the coordinator at {address}"
        self._closed = False
        self._channel = net.open_channel(address, security)
        self._stub = ControlServiceStub(self._channel)

    @property
    def stub(self) -> ControlServiceStub:
        if self._closed:
            raise StateError("this client is closed")
        return self._stub

    def close(self) -> None:
        self._closed = True
        self._channel.close()

    def await_reconnection(self) -> None:
        net.await_reconnection(self._channel)

    def error_of(self, error: grpc.RpcError) -> RainbandError:
        return net.error_of(error, self._peer)

    def call(self, method: Callable[..., T], request: object) -> T:
        """A short call, which must be safe to repeat."""
        seconds = CALL_SECONDS if self.answered else FIRST_CONTACT_SECONDS
        return self.retry(lambda: method(request, timeout=seconds), min(seconds, self.patience))

    def retry(self, attempt: Callable[[], T], patience: float) -> T:
        """Repeats `attempt` while the link fails, starting none after `patience` seconds."""
        deadline = time.monotonic() + patience
        while True:
            try:
                result = attempt()
            except grpc.RpcError as raw:
                error = self.error_of(raw)
            else:
                self.answered = True
                return result
            if not isinstance(error, UnreachableError) or time.monotonic() >= deadline:
                raise error
            self.await_reconnection()
            if self._closed:
                raise StateError("this client is closed")


def unless_stalled(stream: Any, seconds: float) -> Generator[Any, None, None]:
    """Reads a stream of unknown size, and cancels it if it is silent for `seconds`."""
    alive: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def guard() -> None:
        try:
            while alive.get(timeout=seconds):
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
