"""The coordinator's Prometheus metrics: the queue, the demand, throughput and the mirror."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from rainband.records import Mirror
from rainband_coordinator.decide.records import ACTIVE, Run
from rainband_coordinator.operate.coordinator import Coordinator

_OF_A_RUN: dict[str, tuple[str, Callable[[Run], float]]] = {
    "samples": ("Samples applied. A rollback lowers it.", lambda run: run.progress.samples),
    "steps": ("Steps done. A rollback lowers it.", lambda run: run.progress.steps),
    "total_steps": ("Steps in all.", lambda run: run.progress.total_steps),
    "workers": ("Workers that it holds.", lambda run: run.workers_in(run.seats)),
}


def collect(coordinator: Coordinator) -> Iterator[Metric]:
    cluster = coordinator.cluster
    runs, work = [life.run for life in cluster.active], cluster.work()
    by_state = GaugeMetricFamily("rainband_runs", "Active runs.", labels=["state"])
    for state in ACTIVE:
        by_state.add_metric([state], sum(run.state == state for run in runs))
    yield by_state

    # The label has no value for a draining node, which is still at work.
    counts = Counter(
        (node.is_worker, "busy" if work[node.id] else node.state([]))
        for node in cluster.nodes.values()
        if node.connected
    )
    nodes = GaugeMetricFamily("rainband_nodes", "Attached nodes.", labels=["role", "state"])
    for role in ("worker", "server"):
        for doing in ("busy", "idle", "drained"):
            nodes.add_metric([role, doing], counts[role == "worker", doing])
    yield nodes

    unstarted = coordinator.database.sweeps.unstarted_counts()
    yield GaugeMetricFamily(
        "rainband_trials_queued", "Trials not yet runs.", sum(unstarted.values())
    )
    yield GaugeMetricFamily(
        "rainband_workers_wanted",
        "Workers that the active runs and sweeps could use now.",
        _demand(coordinator, runs, unstarted),
    )
    for name, (text, read) in _OF_A_RUN.items():
        gauge = GaugeMetricFamily(f"rainband_run_{name}", text, labels=["run"])
        for run in runs:
            gauge.add_metric([run.id], read(run))
        yield gauge
    if mirror := coordinator.mirror_status():
        yield from _of_the_mirror(mirror)


def _of_the_mirror(mirror: Mirror) -> Iterator[Metric]:
    yield GaugeMetricFamily(
        "rainband_mirror_healthy",
        "1 if the mirror has a whole copy, and the latest try to update it has not failed.",
        mirror.lag_seconds is not None and not mirror.fault,
    )
    if mirror.lag_seconds is not None:
        yield GaugeMetricFamily(
            "rainband_mirror_lag_seconds",
            "How much older the mirror's copy is than the state.",
            mirror.lag_seconds,
        )


def _demand(coordinator: Coordinator, runs: list[Run], unstarted: dict[str, int]) -> int:
    by_sweep: defaultdict[str, int] = defaultdict(int)
    for run in runs:
        by_sweep[run.sweep_id] += run.most_processes
    total = by_sweep.pop("", 0)
    for sweep_id in by_sweep.keys() | unstarted.keys():
        spec = coordinator.database.sweeps.find(sweep_id).spec
        wanted = by_sweep[sweep_id]
        if spec.settings.execution == "simultaneous":
            wanted += unstarted.get(sweep_id, 0) * spec.first_trial().processes
        total += min(wanted, spec.settings.pool_size or wanted)
    return total
