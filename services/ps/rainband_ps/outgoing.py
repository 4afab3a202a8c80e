"""The chunks of one reply, all of one version."""

import threading
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import chain

from rainband import wire


class Outgoing:
    """Reads the live weights as the chunks are sent, which needs no copy of them.

    If an update comes first, `freeze` reads the rest before the weights change.
    """

    def __init__(self, parts: Mapping[str, memoryview], version: int) -> None:
        self.version = version
        self.sizes = {name: len(memory) for name, memory in parts.items()}
        self._unread = chain.from_iterable(wire.encode_part(*part) for part in parts.items())
        self._frozen: deque[bytes] = deque()
        self._lock = threading.Lock()

    def freeze(self) -> None:
        with self._lock:
            self._frozen.extend(self._unread)

    def __iter__(self) -> Iterator[bytes]:
        while True:
            with self._lock:
                frame = self._frozen.popleft() if self._frozen else next(self._unread, None)
            if frame is None:
                return
            yield frame
