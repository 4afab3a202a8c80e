"""Where a run's time went, and what would most speed it up."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

ACTIVITIES = ("data", "compute", "encoding", "network", "waiting")
_MOSTLY_COMPUTE = 0.8
_INT8 = 0.25


@dataclass(frozen=True)
class WorkerStats:
    """`run.proto` says what counts towards each activity."""

    name: str
    batches: int = 0
    data_seconds: float = 0.0
    compute_seconds: float = 0.0
    encoding_seconds: float = 0.0
    network_seconds: float = 0.0
    waiting_seconds: float = 0.0
    sent_bytes: int = 0
    sending_seconds: float = 0.0

    def seconds(self, activity: str) -> float:
        return float(getattr(self, f"{activity}_seconds"))

    @property
    def total_seconds(self) -> float:
        return sum(map(self.seconds, ACTIVITIES))

    @property
    def link_rate(self) -> float | None:
        """Bits a second while a push was on its way; None if none crossed a network."""
        return 8 * self.sent_bytes / self.sending_seconds if self.sending_seconds else None

    @property
    def link_busy(self) -> float:
        """The share of its time in which a push was on its way, whatever else it was doing."""
        return self.sending_seconds / (max(self.total_seconds, self.sending_seconds) or 1)


@dataclass(frozen=True)
class ServerStats:
    name: str
    applying_seconds: float = 0.0
    bytes_in: int = 0
    bytes_out: int = 0
    """Shared memory counts towards neither."""
    receiving_seconds: float = 0.0


@dataclass(frozen=True)
class RunStats:
    workers: tuple[WorkerStats, ...] = ()
    servers: tuple[ServerStats, ...] = ()
    mean_staleness: float = 0.0
    """Of the pushes that counted, in updates."""
    max_staleness: int = 0

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "RunStats":
        workers = tuple(WorkerStats(**worker) for worker in fields["workers"])
        servers = tuple(ServerStats(**server) for server in fields["servers"])
        return cls(workers, servers, fields["mean_staleness"], fields["max_staleness"])


def activities_of(spec: Mapping[str, Any]) -> tuple[str, ...]:
    """From outside a torchrun script, all that is not a collective looks like computing."""
    return ("compute", "network", "waiting") if spec.get("torchrun") else ACTIVITIES


def who_is_timed(spec: Mapping[str, Any]) -> str:
    """A group has the name and the times of its first worker, and the batches of all."""
    return "group" if _has_groups(spec) else "worker"


def _has_groups(spec: Mapping[str, Any]) -> bool:
    return (spec.get("processes_per_worker") or spec.get("gpus_per_worker") or 1) != 1


def bottleneck(stats: RunStats, spec: Mapping[str, Any]) -> str:
    """One sentence: the largest cost besides computing, and the setting that relieves it."""
    total = sum(worker.total_seconds for worker in stats.workers)
    if not total:
        return "No worker has finished a batch yet."
    shares = {a: sum(worker.seconds(a) for worker in stats.workers) / total for a in ACTIVITIES}
    if (compute := shares.pop("compute")) >= _MOSTLY_COMPUTE:
        return f"Workers compute for {compute:.0%} of their time; to go faster, raise workers."
    activity = max(shares, key=shares.__getitem__)
    if spec.get("torchrun"):
        return _sentence(shares[activity], *_of_ranks(activity, stats, spec))
    if activity == "waiting":
        applying = max((server.applying_seconds for server in stats.servers), default=0.0)
        if applying > shares["waiting"] * total / len(stats.workers) / 2:
            return _sentence(shares["waiting"], "waiting for updates", "raise shards or batch_size")
    return _sentence(shares[activity], *_cause_and_remedy(activity, stats, spec))


def _sentence(share: float, cause: str, remedy: str) -> str:
    return f"Workers spend {share:.0%} of their time {cause}; {remedy}."


def _cause_and_remedy(activity: str, stats: RunStats, spec: Mapping[str, Any]) -> tuple[str, str]:
    from rainband.spec.modes import MODES, Averaging  # which `--help` need not wait for

    mode, compressed = spec["mode"], spec["compression"] != "none"
    fully_synchronous = (mode["type"], mode.get("sync_freq")) == ("synchronous", 1)
    rarer = MODES.get(mode["type"], Averaging).fewer_exchanges  # a newer coordinator has more
    if activity == "data":
        return "loading data", "raise loader_workers"
    if activity == "encoding":
        return "preparing pushes", "set compression to none" if compressed else rarer
    if rate := _rate_if_slow(stats, 1.0 if compressed else _INT8):
        cause = f"on links of {rate / 1e6:,.0f} Mbit/s"
        if mode["type"] != "diloco":
            return cause, "use mode diloco" + ("" if compressed else ", with compression int8")
        if compressed:
            return cause, rarer
    if activity == "network":
        if _are_pushes_small(stats):
            return "on round trips", rarer
        return "on the network", "raise shards" if compressed else "set compression to int8"
    if fully_synchronous and _has_groups(spec):  # which downpour does not take
        return "waiting for each other", "use mode diloco, in which a group rarely waits"
    if fully_synchronous:
        return "waiting for each other", "use mode downpour, which has no barrier"
    return "waiting for each other", rarer


def _of_ranks(activity: str, stats: RunStats, spec: Mapping[str, Any]) -> tuple[str, str]:
    """A torchrun script has no mode to change, so most remedies are in the script."""
    rarer = "raise the script's batch size, or add up gradients under no_sync"
    if activity == "waiting":
        return "waiting for each other", "give the ranks equal work, and machines of equal speed"
    if _are_pushes_small(stats):
        return "on round trips", rarer
    return "on the network", "set compression to int8" if spec["compression"] == "none" else rarer


def _are_pushes_small(stats: RunStats) -> bool:
    batches = max(sum(worker.batches for worker in stats.workers), 1)
    return sum(server.bytes_in for server in stats.servers) / batches < 100_000


def _rate_if_slow(stats: RunStats, shrink: float) -> float | None:
    """The links' mean rate, if pushes of that share of their size would outlast the computing."""
    sending = sum(worker.sending_seconds for worker in stats.workers)
    if shrink * sending <= sum(worker.compute_seconds for worker in stats.workers):
        return None
    return 8 * sum(worker.sent_bytes for worker in stats.workers) / sending
