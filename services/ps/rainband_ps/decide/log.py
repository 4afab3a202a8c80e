"""The commit log: every decision of shard 0, which all shards then apply in the same order."""

from rainband.v1.shard_pb2 import Commit


class Log:
    def __init__(self) -> None:
        self.length = 0
        self._outbox: list[Commit] = []

    def emit(self, commit: Commit) -> int:
        """Gives the commit's number."""
        self._outbox.append(commit)
        self.length += 1
        return self.length

    def drain(self) -> list[Commit]:
        outbox, self._outbox = self._outbox, []
        return outbox
