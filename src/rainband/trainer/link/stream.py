"""One worker's long-lived stream to one shard, and the two threads that move its tensors.

Each starts only when there are tensors for it. With shared memory there are none, and a turn is
then one small message each way, which no other thread has to be woken for.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from queue import SimpleQueue

from rainband.errors import RainbandError
from rainband.rpc.address import Address
from rainband.security import Security
from rainband.tensors import wire
from rainband.tensors.chunks import BUCKET_BYTES, Bucket
from rainband.tensors.layout import Span
from rainband.tensors.stream import Stream
from rainband.trainer.device.flat import DeviceFlat
from rainband.trainer.link.downlink import Destination
from rainband.trainer.link.window import Window
from rainband.v1 import shard_pb2 as pb


class SessionLost(Exception):
    """A stream has ended. Whatever was not yet committed goes back to the ledger."""

    def __init__(self, cause: RainbandError) -> None:
        super().__init__(str(cause))
        self.cause = cause


class ShardStream:
    """Only `reply` and `segment_for` raise SessionLost. Any thread may `close`."""

    def __init__(
        self, address: str, span: Span, security: Security, fragments: Sequence[Span] = ()
    ) -> None:
        self.span, self.fragments = span, fragments
        self.last_traffic = time.monotonic()
        self.is_awaited = False
        """A thread is waiting for a reply."""
        self._stream = Stream(address, security)
        self._is_local = Address.parse(address).is_this_host
        self._causes: list[RainbandError] = []
        """Why it ended. The first counts, which may be that of a stream that it is tied to."""
        self._segments: dict[str, bool] = {}
        self._destinations: deque[Destination | None] = deque()
        """For each request that has yet to be answered."""
        self._outbox: SimpleQueue[Iterable[wire.Frame] | None] = SimpleQueue()
        self._replies: SimpleQueue[pb.Reply | Exception] = SimpleQueue()
        self._writer: threading.Thread | None = None
        self._reader: threading.Thread | None = None
        self._window: Window | None = None
        self._room = threading.Condition()

    @staticmethod
    def tie(streams: Sequence["ShardStream"]) -> None:
        """They end together, since the answer on each depends on what the others deliver."""
        causes: list[RainbandError] = []

        def end(cause: RainbandError) -> None:
            causes.append(cause)
            for stream in streams:
                stream._stream.cancel()

        for stream in streams if len(streams) > 1 else ():
            stream._causes = causes
            stream._stream.when_ended(end)

    @property
    def shares_memory(self) -> bool:
        return any(self._segments.values())

    def greet(self, hello: pb.Hello) -> pb.Reply:
        self.is_awaited = True
        try:
            return self._stream.greet(hello)
        except RainbandError as error:
            raise self._lost(error) from None
        finally:
            self.is_awaited = False

    def pace(self, window: Window, lock: threading.Lock) -> None:
        """Chunks that cross a network follow the link's rate. `lock` guards the window."""
        if not self._is_local:
            self._window, self._room = window, threading.Condition(lock)
            self._start_reading()  # for the receipts, and to notice a dead link

    def span_of(self, part: str) -> Span:
        _, fragment = wire.split_fragment(part)
        return self.span if fragment is None else self.fragments[fragment]

    def segment_for(self, flat: DeviceFlat) -> str:
        """The name under which the server has mapped that memory; empty if it could not."""
        if flat.segment is None:
            return ""
        offer = flat.segment.offer
        if offer.name not in self._segments:
            self.ask(pb.TrainRequest(share=offer))
            self._segments[offer.name] = self.reply().shared
        return offer.name if self._segments[offer.name] else ""

    def send(self, request: pb.TrainRequest) -> None:
        """One that is not answered."""
        self.send_frames([wire.frame(request)])

    def send_frames(self, frames: Iterable[wire.Frame], is_slow: bool = False) -> None:
        """In order. If they are slow to come or to go, the caller does not wait for them."""
        if is_slow and not self._writer:
            self._writer = _started(self._write_ahead)
        (self._outbox.put if self._writer else self._write)(frames)

    def send_bucket(self, part: str, bucket: Bucket, data: Callable[[Bucket], memoryview]) -> None:
        """`data` waits for the bytes of one of the bucket's chunks."""
        self.send_frames(self._chunks(part, bucket, data), is_slow=True)

    def ask(self, request: pb.TrainRequest, into: Destination | None = None) -> None:
        """From now until the `reply`, the destination is the server's to write to."""
        self._destinations.append(into)
        if into and not self.shares_memory:
            self._start_reading()
        self.send(request)

    def reply(self) -> pb.Reply:
        self.is_awaited = True
        try:
            if not self._reader:
                return self._read()
            if isinstance(reply := self._replies.get(), Exception):
                self._replies.put(reply)
                raise reply
            return reply
        except RainbandError as error:
            raise self._lost(error) from None
        finally:
            self.is_awaited = False

    def close(self) -> None:
        """A `reply` that is waiting raises SessionLost."""
        self._outbox.put(None)
        self._stream.close()

    def finish_writing(self) -> None:
        """After `close`, waits until nothing more can land in a destination."""
        if self._reader:
            self._reader.join()

    def _lost(self, error: RainbandError) -> SessionLost:
        self._causes.append(error)
        return SessionLost(self._causes[0])

    def _chunks(
        self, part: str, bucket: Bucket, data_of: Callable[[Bucket], memoryview]
    ) -> Iterator[wire.Frame]:
        window = self._window
        for piece in bucket.cut(window.chunk_size if window else BUCKET_BYTES):
            chunk, data = piece.describe(part), data_of(piece)
            if window:
                with self._room:
                    self._room.wait_for(lambda: window.has_room(self) or not self._window)
                    window.sent(self, len(data), time.monotonic())
                chunk.wants_receipt = True
            yield wire.chunk_frame((chunk, data))

    def _write(self, frames: Iterable[wire.Frame]) -> None:
        for frame in frames:
            self._stream.send(frame)
            self.last_traffic = time.monotonic()

    def _write_ahead(self) -> None:
        try:
            for frames in iter(self._outbox.get, None):
                self._write(frames)
        finally:  # the server must not wait for what a fault of the device has kept back
            self._stream.cancel()

    def _read(self) -> pb.Reply:
        """Takes in all that comes before the next reply."""
        while True:
            response, data = self._stream.read(self._room_for)
            self.last_traffic, kind = time.monotonic(), response.WhichOneof("kind")
            if kind == "receipt" and self._window:
                with self._room:
                    self._window.answered(self, self.last_traffic)
                    self._room.notify()
            elif kind == "chunk":
                self._destination.take(self.span_of(response.chunk.part), response.chunk, data)
            elif kind == "reply":
                for part in (part for part in response.reply.parts if part.shared):
                    self._destination.take_shared(self.span, part.name)
                self._destinations.popleft()
                return response.reply

    def _room_for(self, chunk: pb.Chunk, size: int) -> memoryview:
        return self._destination.room(self.span_of(chunk.part), chunk, size)

    @property
    def _destination(self) -> Destination:
        into = self._destinations[0]
        assert into is not None, "the server sent tensors that nobody asked for"
        return into

    def _start_reading(self) -> None:
        self._reader = self._reader or _started(self._read_ahead)

    def _read_ahead(self) -> None:
        try:
            while True:
                self._replies.put(self._read())
        except Exception as error:
            self._replies.put(error)
        with self._room:
            self._window = None
            self._room.notify()


def _started(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread
