"""Hosts on one machine, each a network namespace behind its own slow link. Needs root."""

import ctypes
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

GIGABIT = "rate 1gbit burst 256kb latency 20ms"
HUNDRED_MEGABIT = "rate 100mbit burst 128kb latency 20ms"
_CLONE_NEWNET = 0x40000000


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    @property
    def prefix(self) -> list[str]:
        """Runs the command that follows it on this host."""
        return ["ip", "netns", "exec", self.namespace]


def available() -> bool:
    return os.geteuid() == 0 and all(map(shutil.which, ("ip", "tc")))


@contextmanager
def network(count: int, name: str = "rainband", link: str = GIGABIT) -> Iterator[list[Host]]:
    """The switch is in a namespace too, so nothing is connected to the machine's own network."""
    switch = f"{name}-{os.getpid()}"
    hosts = [Host(f"{switch}-{number}", f"10.74.70.{number + 1}") for number in range(count)]
    with ExitStack() as stack:
        for namespace in (switch, *(host.namespace for host in hosts)):
            _run(f"ip netns add {namespace}")
            stack.callback(_run, f"ip netns delete {namespace}")
        _run(f"ip -n {switch} link add switch up type bridge")
        for number, host in enumerate(hosts):
            own, port = host.namespace, f"port{number}"
            _run(f"ip -n {switch} link add {port} type veth peer name eth0 netns {own}")
            _run(f"ip -n {switch} link set {port} master switch up")
            _run(f"ip -n {own} address add {host.address}/24 dev eth0")
            for device in ("lo", "eth0"):
                _run(f"ip -n {own} link set {device} up")
            for namespace, device in ((switch, port), (own, "eth0")):
                _run(f"tc -n {namespace} qdisc replace dev {device} root tbf {link}")
        yield hosts


def enter(host: Host) -> None:
    """Moves this thread, and all that it starts, to the host."""
    with Path("/run/netns", host.namespace).open() as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"cannot enter {host.namespace}")


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)
