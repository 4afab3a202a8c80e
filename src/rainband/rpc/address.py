"""HOST:PORT addresses, and finding one of our own that peers can reach."""

import ipaddress
import socket
from dataclasses import dataclass

import psutil

from rainband.errors import SpecError

COORDINATOR_PORT = 7470
SERVER_PORT = 7471
CONSOLE_PORT = 7480
DEFAULT_COORDINATOR = f"127.0.0.1:{COORDINATOR_PORT}"


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int = COORDINATOR_PORT) -> "Address":
        """Reads `host`, `host:port`, `[::1]:port`, or `:port` for every interface."""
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


def reachable_host(coordinator: Address) -> str:
    """This machine's address on the network that the coordinator is on. Sends no packet."""
    try:
        family, _, _, _, target = socket.getaddrinfo(
            coordinator.host, coordinator.port, type=socket.SOCK_DGRAM
        )[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # for UDP this only asks the routing table
            host = str(probe.getsockname()[0])
        if not Address(host, 0).is_loopback:
            return host
    except OSError:
        pass
    # The route says nothing about how other machines get here, so take the first live interface.
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    for name, addresses in psutil.net_if_addrs().items():
        for found in addresses:
            usable = name in up and found.family == socket.AF_INET
            if usable and not Address(found.address, 0).is_loopback:
                return found.address
    return "127.0.0.1"
