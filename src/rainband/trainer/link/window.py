"""How large a worker's chunks are, and how many may be on their way, from its link's measured rate.

A server can average a range only once every worker's chunk of it is there. Senders that each fill
the link's queue get ahead of each other by turns, and a large chunk holds back its own answer. So
a chunk lasts a few milliseconds, and a stream sends only as far ahead as fills the link.
"""

import math
from collections import defaultdict, deque
from collections.abc import Hashable

from rainband.tensors.chunks import BUCKET_BYTES

SMALLEST_CHUNK = 32 << 10
"""Below this, the cost of each message outweighs what it gains."""
_CHUNK_SECONDS = 0.004
_FAST_RATE = 40e6
"""Above this, chunks last longer in proportion. What holds such a link back may be the CPU, and
then small chunks would lower the rate, and so make themselves smaller still."""
_SAMPLE_SECONDS = 0.1
_SLACK_SECONDS = 0.002
"""On a fast link, a stream sends this far ahead however short its chunks are, since a thread at
either end may be kept waiting."""


class Window:
    """For all the streams that share the link. Each one's receipts come in order."""

    def __init__(self) -> None:
        self.chunk_size = SMALLEST_CHUNK
        self.delivered = 0
        self.busy_seconds = 0.0
        """The time in which anything was on its way."""
        self._on_their_way: defaultdict[Hashable, deque[tuple[int, float]]] = defaultdict(deque)
        self.round_trip = math.inf
        self._in_the_air = self._slack = self._since = 0.0
        self._rates: deque[float] = deque(maxlen=8)
        self._sampled = 0, 0.0

    def has_room(self, stream: Hashable) -> bool:
        busy = max(len(self._on_their_way), 1)
        # Among several streams, the others keep the link busy while one waits for its receipt.
        least = max(self.chunk_size, self._slack) * (2 if busy < 3 else 1)
        limit = max(least, self._in_the_air / busy)
        return sum(size for size, _ in self._on_their_way.get(stream, ())) < limit

    def sent(self, stream: Hashable, size: int, now: float) -> None:
        if not self._on_their_way:
            self._since = now
        self._on_their_way[stream].append((size, now))

    def answered(self, stream: Hashable, now: float) -> None:
        size, sent_at = self._on_their_way[stream].popleft()
        if not self._on_their_way[stream]:
            del self._on_their_way[stream]
        self.round_trip = min(self.round_trip, now - sent_at)
        self.delivered += size
        self.busy_seconds += now - self._since
        self._since = now
        delivered, seconds = self._sampled
        if self.busy_seconds - seconds >= _SAMPLE_SECONDS:
            self._rates.append((self.delivered - delivered) / (self.busy_seconds - seconds))
            self._sampled = self.delivered, self.busy_seconds
            self._resize(max(self._rates))

    def _resize(self, rate: float) -> None:
        seconds = _CHUNK_SECONDS * max(rate / _FAST_RATE, 1)
        wanted = 2 ** int(math.log2(max(rate * seconds, SMALLEST_CHUNK)))
        self.chunk_size = min(wanted, BUCKET_BYTES)
        # While this is what holds the rate down, each sample doubles it.
        self._in_the_air = 2 * rate * self.round_trip
        self._slack = rate * _SLACK_SECONDS
