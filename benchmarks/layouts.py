"""Which process is on which host, and what joins the hosts.

With W workers, K shards apart, pushes of M bytes and links of B bytes a second, a worker's link
carries M each way and a server's W·M ÷ K. So an exchange takes 2·M·max(1, W ÷ K) ÷ B, or half of
that with the optimizer on the workers, where the mean comes down while the push goes up.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count

import links
from links import Host

_NAMES = (f"rainband{number}" for number in count())
"""Several layouts may stand at once."""


@dataclass(frozen=True)
class Places:
    workers: tuple[Host, ...]
    coordinator: Host
    servers: tuple[Host, ...]
    tls: bool = False


@dataclass(frozen=True)
class OneHost:
    """All processes are on this machine as it is, with one server."""

    workers: int


@dataclass(frozen=True)
class Layout:
    """The coordinator has a host of its own, and so has each worker unless they share."""

    workers: int
    servers: int
    link: str | None
    servers_beside_workers: bool = False
    round_trip_ms: int = 0
    mtu: int = links.USUAL_MTU
    tls: bool = False
    """For Rainband. DDP always sends in the clear."""
    workers_per_host: int = 1

    @contextmanager
    def build(self) -> Iterator[Places]:
        machines = self.workers // self.workers_per_host
        size = machines + 1 + (0 if self.servers_beside_workers else self.servers)
        with links.network(size, next(_NAMES), self.link, self.round_trip_ms, self.mtu) as hosts:
            own, (coordinator, *others) = hosts[:machines], hosts[machines:]
            servers = own[: self.servers] if self.servers_beside_workers else others
            workers = (host for host in own for _ in range(self.workers_per_host))
            yield Places(tuple(workers), coordinator, tuple(servers), self.tls)


TWO_ON_GIGABIT = Layout(2, 2, links.GIGABIT)
TWO_ON_TEN_GIGABIT = Layout(2, 2, links.TEN_GIGABIT, mtu=links.JUMBO_MTU)
TWO_ON_TEN_GIGABIT_TLS = replace(TWO_ON_TEN_GIGABIT, tls=True)
# One worker alone would have nothing to send.
TWO_UNSHAPED_TLS = Layout(2, 1, None, mtu=links.JUMBO_MTU, tls=True)
# With four workers on two cores, faster links than these would measure the CPU.
FOUR_BESIDE = Layout(4, 4, links.HUNDRED_MEGABIT, servers_beside_workers=True)
FOUR_APART = Layout(4, 4, links.HUNDRED_MEGABIT)
TWO_OF_TWO = Layout(4, 2, links.HUNDRED_MEGABIT, workers_per_host=2)
FOUR_ON_TWENTY_MEGABIT = Layout(4, 1, links.TWENTY_MEGABIT)
# These need more cores than two.
FOUR_ON_GIGABIT = Layout(4, 4, links.GIGABIT)
FOUR_ON_TEN_GIGABIT_TLS = replace(TWO_ON_TEN_GIGABIT_TLS, workers=4, servers=4)
FOUR_BESIDE_ON_TEN_GIGABIT_TLS = replace(FOUR_ON_TEN_GIGABIT_TLS, servers_beside_workers=True)
