"""What passes between shard 0 and the others is kept until it has arrived, to outlast a cut."""

import threading
from collections import deque
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Generic, TypeVar

from rainband.errors import SpecError
from rainband.v1 import shard_pb2 as pb

Counted = TypeVar("Counted", pb.Log, pb.Word)
Feed = SimpleQueue[pb.Log | None]
"""The entries for one stream. None ends it."""

_COMMITS_AT_ONCE = 64


class Backlog(Generic[Counted]):
    """Its user holds a lock."""

    def __init__(self) -> None:
        self.unheard: deque[Counted] = deque()
        self._count = 0

    def add(self, message: Counted) -> None:
        message.count = self._count = self._count + 1
        self.unheard.append(message)

    def forget_up_to(self, count: int) -> None:
        while self.unheard and self.unheard[0].count <= count:
            self.unheard.popleft()


class Followers:
    """Shard 0's side. Any thread may call it."""

    def __init__(self, shards: int) -> None:
        self._lock = threading.Lock()
        self._backlog: Backlog[pb.Log] = Backlog()
        self._feeds: dict[int, Feed] = {}
        self._have_heard = dict.fromkeys(range(1, shards), 0)
        self._words = dict.fromkeys(range(1, shards), 0)

    def __len__(self) -> int:
        return len(self._words)

    def publish(self, entry: pb.Log) -> None:
        with self._lock:
            self._backlog.add(entry)
            for feed in self._feeds.values():
                feed.put(entry)

    def connect(self, shard: int, heard: int) -> Feed:
        """The log after `heard`. The shard's earlier stream ends."""
        with self._lock:
            if shard not in self._words or heard < self._have_heard[shard]:
                raise SpecError(f"shard {shard} cannot follow this generation")
            if shard in self._feeds:
                self._feeds[shard].put(None)
            feed = self._feeds[shard] = Feed()
            for entry in self._backlog.unheard:
                if entry.count > heard:
                    feed.put(entry)
        return feed

    def read(self, shard: int, feed: Feed) -> Iterator[pb.Log]:
        """Whatever has piled up goes as one message."""
        merged = pb.Log()
        for entry in iter(feed.get, None):
            merged.MergeFrom(entry)
            if feed.empty() or len(merged.commits) >= _COMMITS_AT_ONCE:
                merged.heard = self._words[shard]
                yield merged
                merged = pb.Log()
        yield merged

    def is_news(self, shard: int, word: pb.Word) -> bool:
        with self._lock:
            if word.count <= self._words[shard]:
                return False
            self._words[shard], self._have_heard[shard] = word.count, word.heard
            self._backlog.forget_up_to(min(self._have_heard.values()))
        return True

    def close(self) -> None:
        with self._lock:
            for feed in self._feeds.values():
                feed.put(None)
