"""What a shard's time and traffic go to, for `rainband stats` and for Prometheus."""

import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Literal

from rainband.v1 import run_pb2

if TYPE_CHECKING:
    from prometheus_client import Metric

Total = Literal["bytes_in", "bytes_out", "applying_seconds", "waiting_seconds"]

_AGES = (0, 1, 2, 4, 8, 16, 32, 64, 128, 256)
_TOTALS: dict[Total, tuple[str, str]] = {
    "bytes_in": ("received_bytes", "Bytes of pushes. Shared memory counts for nothing."),
    "bytes_out": ("sent_bytes", "Bytes of pulls. Shared memory counts for nothing."),
    "applying_seconds": ("applying_seconds", "Time spent on commits."),
    "waiting_seconds": ("barrier_wait_seconds", "Time for which shard 0 kept workers waiting."),
}


class Meter:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.totals = dict.fromkeys(_TOTALS, 0.0)
        self._staleness: Counter[int] = Counter()
        self._workers: dict[int, run_pb2.WorkerStats] = {}
        self._senders: set[int] = set()
        self._receiving_seconds = self._since = 0.0

    def add(self, total: Total, amount: float) -> None:
        with self._lock:
            self.totals[total] += amount

    def receiving(self, session: int, is_sending: bool) -> None:
        """The link counts as busy while any session is part of the way through a push."""
        if is_sending != (session in self._senders):
            with self._lock:
                now = time.monotonic()
                self._receiving_seconds += now - self._since if self._senders else 0.0
                self._since = now
                (self._senders.add if is_sending else self._senders.discard)(session)

    def stop_receiving(self) -> None:
        """From every session."""
        for session in self._senders.copy():
            self.receiving(session, False)

    def count_push(self, staleness: int) -> None:
        """One that was accepted, and was that many updates old."""
        with self._lock:
            self._staleness[staleness] += 1

    def hear(self, session: int, worker: str, stats: run_pb2.WorkerStats) -> None:
        """A worker's figures are totals, so they replace its last."""
        stats.name = worker
        with self._lock:
            self._workers[session] = stats

    def read(self) -> run_pb2.ShardStats:
        with self._lock:
            return run_pb2.ShardStats(
                applying_seconds=self.totals["applying_seconds"],
                bytes_in=int(self.totals["bytes_in"]),
                bytes_out=int(self.totals["bytes_out"]),
                receiving_seconds=self._receiving_seconds,
                staleness=self._staleness,
                workers=self._workers.values(),
            )


def collect(meters: Mapping[str, Meter]) -> Iterator["Metric"]:
    """`meters` are by run."""
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

    yield GaugeMetricFamily("rainband_ps_shards", "Shards on this server.", len(meters))
    for key, (name, text) in _TOTALS.items():
        total = CounterMetricFamily(f"rainband_ps_{name}", text, labels=["run"])
        for run, meter in meters.items():
            total.add_metric([run], meter.totals[key])
        yield total
    staleness = HistogramMetricFamily(
        "rainband_ps_staleness", "Pushes that counted, by their age in updates.", labels=["run"]
    )
    for run, meter in meters.items():
        if pushes := dict(meter.read().staleness):
            buckets = [
                (str(most), sum(n for a, n in pushes.items() if a <= most)) for most in _AGES
            ]
            ages = sum(age * count for age, count in pushes.items())
            staleness.add_metric([run], [*buckets, ("+Inf", sum(pushes.values()))], ages)
    yield staleness
