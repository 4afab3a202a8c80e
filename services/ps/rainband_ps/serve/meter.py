"""What one shard's time and traffic go to."""

from collections import Counter

from rainband.v1 import run_pb2


class Meter:
    def __init__(self) -> None:
        self.applying_seconds = 0.0
        self.waiting_seconds = 0.0
        """Of workers that asked for work, or to exchange. On shard 0."""
        self.bytes_in = self.bytes_out = 0
        self.staleness: Counter[int] = Counter()
        """Accepted pushes, by how many updates old they were. On shard 0."""
        self.workers: dict[int, run_pb2.WorkerStats] = {}
        """By session, as each last reported. On shard 0."""

    def read(self) -> run_pb2.ShardStats:
        return run_pb2.ShardStats(
            applying_seconds=self.applying_seconds,
            bytes_in=self.bytes_in,
            bytes_out=self.bytes_out,
            staleness=dict(self.staleness),
            workers=list(self.workers.values()),
        )
