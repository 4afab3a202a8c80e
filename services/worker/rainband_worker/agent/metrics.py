"""A worker's Prometheus metrics. Its agent is not on a step's path, so they count trainers."""

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from rainband_worker.agent.agent import Agent


def collect(agent: Agent) -> Iterator[Metric]:
    yield GaugeMetricFamily("rainband_worker_busy", "1 while it has a run.", int(agent.is_busy))
    ended = CounterMetricFamily("rainband_worker_trainers", "Those that ended.", labels=["outcome"])
    for outcome, count in agent.outcomes.items():
        ended.add_metric([outcome], count)
    yield ended
