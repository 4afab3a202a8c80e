"""HOST:PORT addresses, and finding one of our own that peers can reach."""

import ipaddress
import socket
from contextlib import suppress
from dataclasses import dataclass, replace

import psutil

from rainband.errors import SpecError

COORDINATOR_PORT = 7470
SERVER_PORT = 7471
CONSOLE_PORT = 7480
DEFAULT_COORDINATOR = f"127.0.0.1:{COORDINATOR_PORT}"
MACHINE_DOMAIN = ".machine.rainband.invalid"
"""Of the names in joined machines' certificates. No real host has one (RFC 6761)."""


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    tls_name: str = ""
    """What the certificate there must name, in place of the host."""

    @classmethod
    def parse(cls, text: str, default_port: int = COORDINATOR_PORT) -> "Address":
        """Reads `host`, `host:port`, `[::1]:port`, or `:port` for every interface.

        It also reads what `for_callers` gives.
        """
        tls_name, at, rest = text.partition("@")
        if at and tls_name.endswith(MACHINE_DOMAIN):
            return replace(cls.parse(rest, default_port), tls_name=tls_name)
        host, colon, port = text.strip().rpartition(":")
        if not colon or port.endswith("]"):
            host, port = text.strip(), str(default_port)
        bracketed = host.startswith("[") and host.endswith("]")
        valid_port = port.isascii() and port.isdigit() and int(port) < 2**16
        if not text.strip() or not valid_port or "/" in host or (":" in host and not bracketed):
            raise SpecError(f"{text!r} is not an address; write HOST:PORT, or [::1]:PORT for IPv6")
        return cls(host.strip("[]") or "0.0.0.0", int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def for_callers(self) -> str:
        """As a server tells it to the coordinator, which hands it on."""
        return f"{self.tls_name}@{self}" if self.tls_name else str(self)

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def is_this_host(self) -> bool:
        own = (each.address for addresses in psutil.net_if_addrs().values() for each in addresses)
        return self.is_loopback or self.host in own

    @property
    def is_wildcard(self) -> bool:
        return self.host in ("0.0.0.0", "::")


def host_towards(peer: Address) -> str:
    """The address that a connection to `peer` would come from, or "" if there is no route."""
    with suppress(OSError):
        family, *_, target = socket.getaddrinfo(peer.host, peer.port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # for UDP this only asks the routing table
            return str(probe.getsockname()[0])
    return ""


def reachable_host(coordinator: Address) -> str:
    """This machine's address on the network that the coordinator is on. Sends no packet."""
    if (host := host_towards(coordinator)) and not Address(host, 0).is_loopback:
        return host
    # The route says nothing about how other machines get here, so take the first live interface.
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    for name, addresses in psutil.net_if_addrs().items():
        for found in addresses:
            usable = name in up and found.family == socket.AF_INET
            if usable and not Address(found.address, 0).is_loopback:
                return found.address
    return "127.0.0.1"
