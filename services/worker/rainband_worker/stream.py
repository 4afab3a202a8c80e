"""One worker's long-lived stream to one shard."""

import time
from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue

import grpc

from rainband import wire
from rainband.errors import RainbandError, UnreachableError
from rainband.net import error_of, open_channel
from rainband.security import Security
from rainband.v1 import shard_pb2 as pb


class SessionLost(Exception):
    """A stream has ended. Whatever was not yet committed goes back to the ledger."""

    def __init__(self, cause: RainbandError) -> None:
        super().__init__(str(cause))
        self.cause = cause


class ShardStream:
    def __init__(self, address: str, security: Security) -> None:
        self._peer = f"the server at {address}"
        self._outbox: SimpleQueue[Iterable[bytes] | None] = SimpleQueue()
        self.last_traffic = time.monotonic()
        self._channel = open_channel(address, security)
        train: grpc.StreamStreamMultiCallable[bytes, bytes]
        train = self._channel.stream_stream(wire.TRAIN_METHOD)  # with no serializers: raw frames
        self._call = train(self._frames())

    def send(self, request: pb.TrainRequest) -> None:
        self._outbox.put((request.SerializeToString(),))

    def send_part(self, part: str, memory: memoryview) -> pb.Part:
        """Returns at once. The memory is read as it is sent, so it must stay until the reply."""
        self._outbox.put(wire.encode_part(part, memory))
        return pb.Part(name=part, size=len(memory))

    def read_reply(self) -> pb.Reply:
        return self._read()[0].reply

    def read_parts(self, reply: pb.Reply, target: Callable[[str, int], memoryview]) -> None:
        """`target(name, size)` says where each of the reply's parts goes."""
        memories = {part.name: target(part.name, part.size) for part in reply.parts}
        missing = sum(part.size for part in reply.parts)
        while missing:
            response, data = self._read()
            chunk = response.chunk
            memories[chunk.part][chunk.offset : chunk.offset + len(data)] = data
            missing -= len(data)

    def close(self) -> None:
        """May be called from any thread; a read that is waiting raises SessionLost."""
        self._outbox.put(None)
        self._call.cancel()
        self._channel.close()

    def _frames(self) -> Iterator[bytes]:
        for frames in iter(self._outbox.get, None):
            for frame in frames:
                self.last_traffic = time.monotonic()
                yield frame

    def _read(self) -> tuple[pb.TrainResponse, memoryview]:
        try:
            frame = next(self._call)
        except grpc.RpcError as failure:
            raise SessionLost(error_of(failure, self._peer)) from None
        except StopIteration:
            raise SessionLost(UnreachableError(f"{self._peer} ended the stream")) from None
        self.last_traffic = time.monotonic()
        return wire.decode(pb.TrainResponse, frame)
