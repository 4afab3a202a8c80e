"""The parts of one reply, all of one version."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain

from torch import Tensor

from rainband.v1.shard_pb2 import Part


class Outgoing:
    """Reads the live weights as the chunks are sent, which needs no copy of them.

    If an update comes first, `freeze` reads the rest before the weights change.
    """

    def __init__(self, version: int) -> None:
        self.version = version
        self.parts: list[Part] = []
        self._unread: Iterator[bytes] = iter(())
        self._frozen: deque[bytes] = deque()
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._lock = threading.Lock()

    def add(self, part: Part, frames: Iterable[bytes] = ()) -> None:
        self.parts.append(part)
        self._unread = chain(self._unread, frames)

    def add_shared(self, part: Part, source: Tensor, target: Tensor) -> None:
        self.parts.append(part)
        self._copies.append((source, target))

    def write_shared(self) -> None:
        """Before the reply is sent, and outside the shard's lock, so that copies overlap."""
        with self._lock:
            while self._copies:
                source, target = self._copies.pop()
                target.copy_(source)

    def freeze(self) -> None:
        self.write_shared()
        with self._lock:
            self._frozen.extend(self._unread)

    def __iter__(self) -> Iterator[bytes]:
        while True:
            with self._lock:
                frame = self._frozen.popleft() if self._frozen else next(self._unread, None)
            if frame is None:
                return
            yield frame
