"""What is going wrong in runs that have not failed, in a sentence for each."""

import time
from collections.abc import Iterable

from rainband_coordinator.decide.cluster import Cluster
from rainband_coordinator.decide.lifecycle import Lifecycle

_RECENT_SECONDS = 60.0
"""Longer than the rest between two tries, so that a run which keeps failing stays marked."""


def troubles(cluster: Cluster, run_ids: Iterable[str]) -> dict[str, str]:
    """By id, for those of the runs that have any."""
    lives = (cluster.runs[each] for each in run_ids if each in cluster.runs)
    return {life.run.id: found for life in lives if (found := _trouble(life, cluster))}


def _trouble(life: Lifecycle, cluster: Cluster) -> str:
    run, now = life.run, time.monotonic()
    if run.failing:
        return f"it is failing: {run.failing.message}"
    for failure in run.suspended.values():
        return f"{failure.node} is suspended: {failure.message}"
    if life.failed_at and now - life.failed_at < _RECENT_SECONDS:
        for failure in filter(None, map(life.suspensions.latest_failure, cluster.nodes)):
            return f"a trainer failed on {failure.node}: {failure.message}"
    if life.shard_strikes.in_a_row and now - life.shard_strikes.not_before < _RECENT_SECONDS:
        return "a server failed in it; see its log"
    return ""
