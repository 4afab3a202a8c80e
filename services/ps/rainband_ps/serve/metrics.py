"""What a shard's time and traffic go to, for `rainband stats` and for Prometheus."""

from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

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


_AGES = (0, 1, 2, 4, 8, 16, 32, 64, 128, 256)
_TOTALS = {
    "received_bytes": ("bytes_in", "Bytes of pushes. Shared memory counts for nothing."),
    "sent_bytes": ("bytes_out", "Bytes of pulls. Shared memory counts for nothing."),
    "applying_seconds": ("applying_seconds", "Time spent on commits."),
    "barrier_wait_seconds": ("waiting_seconds", "Time for which shard 0 kept workers waiting."),
}


def collect(meters: Mapping[str, Meter]) -> Iterator[Metric]:
    """`meters` are by run."""
    yield GaugeMetricFamily("rainband_ps_shards", "Shards on this server.", len(meters))
    for name, (field, text) in _TOTALS.items():
        total = CounterMetricFamily(f"rainband_ps_{name}", text, labels=["run"])
        for run, meter in meters.items():
            total.add_metric([run], getattr(meter, field))
        yield total
    staleness = HistogramMetricFamily(
        "rainband_ps_staleness", "Pushes that counted, by their age in updates.", labels=["run"]
    )
    for run, meter in meters.items():
        if pushes := dict(meter.staleness):
            buckets = [
                (str(most), sum(n for a, n in pushes.items() if a <= most)) for most in _AGES
            ]
            ages = sum(age * count for age, count in pushes.items())
            staleness.add_metric([run], [*buckets, ("+Inf", sum(pushes.values()))], ages)
    yield staleness
