"""One worker's long-lived stream to one shard, and the two threads that move its tensors.

Each starts only when there are tensors for it. With shared memory there are none, and a turn is
then one small message each way, which no other thread has to be woken for.
"""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from queue import SimpleQueue

from rainband.errors import RainbandError
from rainband.rpc.address import Address
from rainband.security import Security
from rainband.tensors import wire
from rainband.tensors.chunks import BUCKET_BYTES, Bucket
from rainband.tensors.stream import Stream
from rainband.trainer.link.window import Window
from rainband.v1 import shard_pb2 as pb


class SessionLost(Exception):
    """A stream has ended. Whatever was not yet committed goes back to the ledger."""

    def __init__(self, cause: RainbandError) -> None:
        super().__init__(str(cause))
        self.cause = cause


class PacedStream(ABC):
    """Only what waits for a reply raises SessionLost. Any thread may `close`."""

    def __init__(self, address: str, security: Security) -> None:
        self.last_traffic = time.monotonic()
        self.is_awaited = False
        """A thread is waiting for a reply."""
        self._stream = Stream(address, security)
        self._is_local = Address.parse(address).is_this_host
        self._causes: list[RainbandError] = []
        """Why it ended. The first counts, which may be that of a stream that it is tied to."""
        self._outbox: SimpleQueue[Iterable[wire.Frame] | None] = SimpleQueue()
        self._replies: SimpleQueue[pb.Reply | Exception] = SimpleQueue()
        self._writer: threading.Thread | None = None
        self._reader: threading.Thread | None = None
        self._window: Window | None = None
        self._room = threading.Condition()

    @staticmethod
    def tie(streams: Sequence["PacedStream"]) -> None:
        """They end together, since the answer on each depends on what the others deliver."""
        causes: list[RainbandError] = []

        def end(cause: RainbandError) -> None:
            causes.append(cause)
            for stream in streams:
                stream._stream.cancel()

        for stream in streams if len(streams) > 1 else ():
            stream._causes = causes
            stream._stream.when_ended(end)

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
            self.start_reading()  # for the receipts, and to notice a dead link

    def start_reading(self) -> None:
        """From now on, chunks are taken in as they come, whether or not a reply is awaited."""
        self._reader = self._reader or _started(self._read_ahead)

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
                self._take(response.chunk, data)
            elif kind == "reply":
                self._conclude(response.reply)
                return response.reply

    @abstractmethod
    def _room_for(self, chunk: pb.Chunk, size: int) -> memoryview:
        """Where a chunk's data is to be read to, before `_take`."""

    @abstractmethod
    def _take(self, chunk: pb.Chunk, data: memoryview) -> None: ...

    def _conclude(self, reply: pb.Reply) -> None:
        """All chunks that the reply is about have been taken."""
        return

    def _read_ahead(self) -> None:
        try:
            while True:
                self._replies.put(self._read())
        except Exception as error:
            self._replies.put(error)
        with self._room:
            self._window = None
            self._room.notify()


def greet_all(greetings: Sequence[tuple[int, PacedStream, pb.Hello]]) -> None:
    """At once, since each takes several round trips. Each hello gets its shard's number.

    A script's `atexit` function may need new streams, and by then an executor takes no more work.
    """
    errors: SimpleQueue[Exception | None] = SimpleQueue()

    def greet(shard: int, stream: PacedStream, hello: pb.Hello) -> None:
        (own := pb.Hello(shard=shard)).MergeFrom(hello)
        try:
            stream.greet(own)
            errors.put(None)
        except Exception as error:
            errors.put(error)

    threads = [_started(partial(greet, *each)) for each in greetings]
    try:
        for _ in threads:
            if error := errors.get():
                raise error
    except BaseException:
        for _shard, stream, _hello in greetings:  # which ends the other greetings
            stream.close()
        raise
    finally:
        for thread in threads:
            thread.join()


def _started(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread
