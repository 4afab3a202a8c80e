"""A parameter server's Prometheus metrics, read off its shards' meters at each scrape."""

from collections.abc import Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from rainband_ps.serve.meter import Meter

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
