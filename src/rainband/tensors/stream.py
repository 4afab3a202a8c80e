"""The caller's side of a `Train` stream, whose messages move to a lane if one can be dialled."""

import threading
from collections.abc import Callable, Iterator
from queue import SimpleQueue

import grpc

from rainband.errors import RainbandError, UnreachableError
from rainband.rpc import lane
from rainband.rpc.address import Address
from rainband.rpc.channels import error_of, open_channel
from rainband.security import Security
from rainband.tensors import wire
from rainband.tensors.chunks import scratch
from rainband.v1 import shard_pb2 as pb

_QUEUED_FRAMES = 2
_STATUS_SECONDS = 2.0
"""For which a lane that has ended waits to hear why from its stream."""


class StreamEnded(UnreachableError):
    """The server had nothing more to say."""


class Stream:
    """Any thread may send or cancel, and one at a time may read."""

    def __init__(self, address: str, security: Security) -> None:
        self._address = Address.parse(address)
        self._peer = f"the server at {self._address}"
        self._needs_seal = bool(security.tls_ca or security.tls_cert)
        self._lane: lane.Lane | None = None
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._sending, self._outbox_room = threading.Lock(), threading.Semaphore(_QUEUED_FRAMES)
        self._ended = threading.Event()
        self._has_pinged = False
        self._channel = open_channel(address, security)
        train: grpc.StreamStreamMultiCallable[bytes, bytes]
        train = self._channel.stream_stream(wire.TRAIN_METHOD)  # with no serializers
        self._call = train(self._queued())
        self._call.add_done_callback(lambda _: self._end())  # type: ignore[attr-defined]

    def greet(self, hello: pb.Hello) -> pb.Reply:
        self.send(wire.frame(pb.TrainRequest(hello=hello)))
        reply = self.read()[0].reply
        if reply.HasField("lane"):
            is_safe = reply.lane.up_key or not self._needs_seal
            dialled = lane.dial(self._address, reply.lane) if is_safe else None
            self.send(wire.frame(pb.TrainRequest(on_lane=dialled is not None)))
            self._lane = dialled
            if dialled:
                dialled.when_silent(self._ping)
            if self._ended.is_set():
                self._end()
        return reply

    def send(self, frame: wire.Frame) -> None:
        """Waits for the link. A failure ends the stream, and shows at the next read."""
        with self._sending:
            if self._ended.is_set():
                return
            if self._lane is None:
                self._outbox_room.acquire()
                self._outbox.put(wire.encode(*frame))
                return
            try:
                self._lane.send(*frame)
            except OSError as error:
                self._give_up(error)

    def read(
        self, room: wire.Room = lambda _, size: scratch(size)
    ) -> tuple[pb.TrainResponse, memoryview]:
        """Raises a RainbandError that says why, once the stream has ended."""
        while self._lane is not None:
            self._has_pinged = False
            try:
                response, data = wire.read_lane(pb.TrainResponse, self._lane, room)
            except OSError as error:
                raise self._give_up(error) from None
            if not response.HasField("ping"):
                return response, data
        try:
            encoded = next(self._call)
        except (grpc.RpcError, StopIteration):
            raise self._cause() from None
        return wire.read_encoded(pb.TrainResponse, encoded, room)

    def when_ended(self, callback: Callable[[RainbandError], object]) -> None:
        """It is called in one of gRPC's threads, and may `cancel` other streams."""
        self._call.add_done_callback(lambda _: callback(self._cause()))  # type: ignore[attr-defined]

    def cancel(self) -> None:
        self._call.cancel()
        self._end()

    def close(self) -> None:
        self.cancel()
        self._channel.close()

    def _ping(self) -> None:
        """Once, since a server that holds a turn reads nothing until it has answered."""
        if not (self._has_pinged or self._sending.locked()):
            self._has_pinged = True
            self.send(wire.frame(pb.TrainRequest(ping=pb.Ping())))

    def _give_up(self, fault: OSError) -> RainbandError:
        """On the lane. If the server ended it, the stream's status says why."""
        assert self._lane is not None
        self._lane.hang_up()
        if self._ended.wait(_STATUS_SECONDS):
            return self._cause()
        self.cancel()
        return UnreachableError(f"cannot reach {self._peer}: {fault.strerror or fault}")

    def _cause(self) -> RainbandError:
        if self._call.code() == grpc.StatusCode.OK:
            return StreamEnded(f"{self._peer} ended the stream")
        return error_of(self._call, self._peer)  # type: ignore[arg-type]

    def _end(self) -> None:
        self._ended.set()
        self._outbox.put(None)
        self._outbox_room.release()
        if self._lane is not None:
            self._lane.hang_up()

    def _queued(self) -> Iterator[bytes]:
        for encoded in iter(self._outbox.get, None):
            self._outbox_room.release()
            yield encoded
