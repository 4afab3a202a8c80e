"""A run's statistics: what each shard of each generation reported, added up by node."""

from collections import Counter, defaultdict

from rainband.v1 import run_pb2
from rainband_coordinator.decide.records import Run, ShardTotals

_TOTALS = ("applying_seconds", "bytes_in", "bytes_out", "receiving_seconds")


def note_stats(run: Run, shard: int, stats: run_pb2.ShardStats) -> None:
    """Reports are totals, so each replaces the one before."""
    workers = [
        (worker.name, {f.name: value for f, value in worker.ListFields() if f.name != "name"})
        for worker in stats.workers
    ]
    run.stats[f"{run.generation}/{shard}"] = ShardTotals(
        server=run.shards[shard].name,
        totals={key: getattr(stats, key) for key in _TOTALS},
        staleness=dict(stats.staleness),
        workers=workers,
    )


def add_up(run: Run) -> run_pb2.RunStats | None:
    if not run.stats:
        return None
    workers: defaultdict[str, Counter[str]] = defaultdict(Counter)
    servers: defaultdict[str, Counter[str]] = defaultdict(Counter)
    staleness: Counter[int] = Counter()
    for shard in run.stats.values():
        servers[shard.server].update(shard.totals)
        staleness += Counter(shard.staleness)
        for name, totals in shard.workers:
            workers[name].update(totals)
    return run_pb2.RunStats(
        workers=[run_pb2.WorkerStats(name=name, **workers[name]) for name in sorted(workers)],
        servers=[run_pb2.ServerStats(name=name, **servers[name]) for name in sorted(servers)],
        mean_staleness=sum(age * n for age, n in staleness.items()) / max(staleness.total(), 1),
        max_staleness=max(staleness, default=0),
    )
