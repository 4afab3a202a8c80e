"""Which process is on which host, in the benchmarks on slow links."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import links
from links import Host


@dataclass(frozen=True)
class Places:
    workers: tuple[Host, ...]
    coordinator: Host
    servers: tuple[Host, ...]


@dataclass(frozen=True)
class Layout:
    """Each worker and the coordinator have a host of their own."""

    workers: int
    servers: int
    link: str
    servers_beside_workers: bool = False
    round_trip_ms: int = 0

    @contextmanager
    def build(self) -> Iterator[Places]:
        count = self.workers + 1 + (0 if self.servers_beside_workers else self.servers)
        with links.network(count, link=self.link, round_trip_ms=self.round_trip_ms) as hosts:
            workers, (coordinator, *others) = hosts[: self.workers], hosts[self.workers :]
            servers = workers[: self.servers] if self.servers_beside_workers else others
            yield Places(tuple(workers), coordinator, tuple(servers))


TWO_ON_GIGABIT = Layout(2, 2, links.GIGABIT)
# With four workers on two cores, faster links than these would measure the CPU.
FOUR_BESIDE = Layout(4, 4, links.HUNDRED_MEGABIT, servers_beside_workers=True)
FOUR_APART = Layout(4, 4, links.HUNDRED_MEGABIT)
FOUR_ON_TWENTY_MEGABIT = Layout(4, 1, links.TWENTY_MEGABIT)
