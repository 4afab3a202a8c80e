"""One worker's long-lived stream to one shard."""

import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain
from queue import SimpleQueue

import grpc

from rainband.errors import RainbandError, UnreachableError
from rainband.rpc.address import Address
from rainband.rpc.channels import CHUNK_BYTES, error_of, open_channel
from rainband.security import Security
from rainband.tensors import wire
from rainband.tensors.chunks import Bucket
from rainband.tensors.layout import Span
from rainband.tensors.shared_memory import Doorbell, Listener
from rainband.v1 import shard_pb2 as pb
from rainband_worker.device.device import Arrival
from rainband_worker.device.flat import DeviceFlat
from rainband_worker.link.window import Window


class SessionLost(Exception):
    """A stream has ended. Whatever was not yet committed goes back to the ledger."""

    def __init__(self, cause: RainbandError) -> None:
        super().__init__(str(cause))
        self.cause = cause


class ShardStream:
    def __init__(
        self, address: str, span: Span, security: Security, fragments: Sequence[Span] = ()
    ) -> None:
        self.span, self.fragments = span, fragments
        self.last_traffic = time.monotonic()
        self.is_awaited = False
        """A thread is waiting to read from it."""
        self._peer = f"the server at {address}"
        self._segments: dict[str, bool] = {}
        self._outbox: SimpleQueue[Iterable[bytes] | None] = SimpleQueue()
        self._channel = open_channel(address, security)
        train: grpc.StreamStreamMultiCallable[bytes, bytes]
        train = self._channel.stream_stream(wire.TRAIN_METHOD)  # with no serializers: raw frames
        self._call = train(self._frames())
        self._incoming: Iterator[bytes] = self._call
        self._doorbell: Doorbell | None = None
        self._is_local = Address.parse(address).is_this_host
        self._window: Window | None = None

    @property
    def shares_memory(self) -> bool:
        return any(self._segments.values())

    def span_of(self, part: str) -> Span:
        _, fragment = wire.split_fragment(part)
        return self.span if fragment is None else self.fragments[fragment]

    def segment_for(self, flat: DeviceFlat) -> str:
        """The name under which the server has mapped that memory; empty if it could not."""
        if flat.segment is None:
            return ""
        offer = flat.segment.offer
        if offer.name not in self._segments:
            self.send(pb.TrainRequest(share=offer))
            self._segments[offer.name] = self.read_reply().shared
            if list(self._segments.values()) == [True]:
                self._open_doorbell()
        return offer.name if self._segments[offer.name] else ""

    def send(self, request: pb.TrainRequest) -> None:
        self.send_frames((request.SerializeToString(),))

    def send_frames(self, frames: Iterable[bytes]) -> None:
        """Never raises. On the gRPC stream, another thread takes them one by one."""
        if self._doorbell is None:
            self._outbox.put(frames)
            return
        for frame in frames:
            self._doorbell.send(frame)
        self.last_traffic = time.monotonic()

    def pace(self, window: Window, lock: threading.Lock) -> None:
        """From here on, chunks follow the link's rate. Only for a server that gives receipts."""
        if not self._is_local:
            self._window, self._room = window, threading.Condition(lock)
            frames: SimpleQueue[bytes | None] = SimpleQueue()
            # At its end, the call says why it ended.
            self._incoming = chain(iter(frames.get, None), self._call)
            threading.Thread(target=self._take_receipts, args=(frames,), daemon=True).start()

    def send_bucket(self, part: str, bucket: Bucket, arrival: Arrival) -> None:
        """The stream's own thread waits for the bytes, cuts them and copies them."""
        self.send_frames(self._chunks(part, bucket, arrival))

    def read_reply(self) -> pb.Reply:
        return self.read()[0].reply

    def read(self) -> tuple[pb.TrainResponse, memoryview]:
        self.is_awaited = True
        try:
            frame = next(self._incoming)
        except grpc.RpcError as failure:
            raise SessionLost(error_of(failure, self._peer)) from None
        except StopIteration:
            raise SessionLost(UnreachableError(f"{self._peer} ended the stream")) from None
        finally:
            self.is_awaited = False
        self.last_traffic = time.monotonic()
        return wire.decode(pb.TrainResponse, frame)

    def close(self) -> None:
        """May be called from any thread; a read that is waiting raises SessionLost."""
        self._outbox.put(None)
        if self._doorbell is not None:
            self._doorbell.hang_up()
        self._call.cancel()
        self._channel.close()

    def _open_doorbell(self) -> None:
        with closing(Listener()) as listener:
            self.send(pb.TrainRequest(doorbell=listener.offer))
            if server := self.read_reply().server_pid:
                self._doorbell = doorbell = listener.accept(server)
                # The stream's status then says why the doorbell hung up.
                self._incoming = chain(doorbell.frames(), self._incoming)
                self._call.add_callback(doorbell.hang_up)
                if not self._call.is_active():
                    doorbell.hang_up()

    def _chunks(self, part: str, bucket: Bucket, arrival: Arrival) -> Iterator[bytes]:
        window = None if self._doorbell else self._window
        for chunk, data in bucket.chunks(
            part, arrival(), window.chunk_size if window else CHUNK_BYTES
        ):
            if window:
                with self._room:
                    self._room.wait_for(lambda: window.has_room(self) or not self._window)
                    window.sent(self, len(data), time.monotonic())
                chunk.wants_receipt = True
            yield wire.encode_chunk(chunk, data)

    def _take_receipts(self, others: SimpleQueue[bytes | None]) -> None:
        with suppress(grpc.RpcError):
            for frame in self._call:
                if frame != wire.RECEIPT or not self._window:
                    others.put(frame)
                    continue
                with self._room:
                    self.last_traffic = time.monotonic()
                    self._window.answered(self, self.last_traffic)
                    self._room.notify()
        others.put(None)
        with self._room:
            self._window = None
            self._room.notify()

    def _frames(self) -> Iterator[bytes]:
        for frames in iter(self._outbox.get, None):
            for frame in frames:
                self.last_traffic = time.monotonic()
                yield frame
