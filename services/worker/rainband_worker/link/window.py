"""How large a stream's chunks are, and how many may be on their way, from its measured rate.

A server can average a range only once every worker's chunk of it is there. Senders that each fill
the link's queue get ahead of each other by turns, and a large chunk holds back its own answer. So
a stream sends about a hundredth of a second at a time, and only as far ahead as fills the link.
"""

import math
from collections import deque

from rainband.rpc.channels import CHUNK_BYTES

SMALLEST_CHUNK = 32 << 10
"""Below this, the cost of each message outweighs what it gains."""
_CHUNK_SECONDS = 0.01
_FAST_RATE = 16e6
"""Above this, chunks last longer in proportion. What holds such a stream back may be the CPU, and
then small chunks would lower the rate, and so make themselves smaller still."""
_SAMPLE_SECONDS = 0.2


class Window:
    def __init__(self) -> None:
        self.chunk_size = SMALLEST_CHUNK
        self._limit = 2 * SMALLEST_CHUNK
        self._on_their_way: deque[tuple[int, float]] = deque()
        self._unanswered = 0
        self._round_trip = math.inf
        self._rates: deque[float] = deque(maxlen=4)
        self._bytes, self._seconds, self._since = 0, 0.0, 0.0

    @property
    def has_room(self) -> bool:
        return self._unanswered < self._limit

    def sent(self, size: int, now: float) -> None:
        if not self._on_their_way:  # the time in which there was nothing to send does not count
            self._since = now
        self._on_their_way.append((size, now))
        self._unanswered += size

    def answered(self, now: float) -> int:
        """The oldest chunk has its receipt. Gives its size."""
        size, sent_at = self._on_their_way.popleft()
        self._unanswered -= size
        self._round_trip = min(self._round_trip, now - sent_at)
        self._bytes += size
        self._seconds += now - self._since
        self._since = now
        if self._seconds >= _SAMPLE_SECONDS:
            self._rates.append(self._bytes / self._seconds)
            self._bytes, self._seconds = 0, 0.0
            self._resize(max(self._rates))
        return size

    def _resize(self, rate: float) -> None:
        seconds = _CHUNK_SECONDS * max(rate / _FAST_RATE, 1)
        wanted = 2 ** int(math.log2(max(rate * seconds, SMALLEST_CHUNK)))
        self.chunk_size = min(wanted, CHUNK_BYTES)
        # While the limit is what holds the rate down, this doubles it.
        self._limit = max(2 * self.chunk_size, int(2 * rate * self._round_trip))
