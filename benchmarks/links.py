"""Hosts on one machine, each a network namespace behind its own shaped link. Needs root."""

import ctypes
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

TEN_GIGABIT = "rate 10gbit burst 2500kb latency 20ms"
GIGABIT = "rate 1gbit burst 256kb latency 20ms"
HUNDRED_MEGABIT = "rate 100mbit burst 128kb latency 20ms"
TWENTY_MEGABIT = "rate 20mbit burst 32kb latency 20ms"
USUAL_MTU, JUMBO_MTU = 1500, 9000
_DELAY_PROGRAMS = ("vde_switch", "wirefilter", "sysctl")
_TCP_AND_IP_BYTES, _ETHERNET_BYTES = 52, 14
_START_SECONDS = 30
_CLONE_NEWNET = 0x40000000


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    @property
    def prefix(self) -> list[str]:
        """Runs the command that follows it on this host."""
        return ["ip", "netns", "exec", self.namespace]


def available(with_delay: bool = False, with_cuts: bool = False) -> bool:
    programs = ("ip", "tc", *(_DELAY_PROGRAMS if with_delay else ()), *["nft"] * with_cuts)
    return os.geteuid() == 0 and all(map(shutil.which, programs))


@contextmanager
def network(
    count: int,
    name: str = "rainband",
    link: str | None = GIGABIT,
    round_trip_ms: int = 0,
    mtu: int = USUAL_MTU,
) -> Iterator[list[Host]]:
    """The switch is in a namespace too, so nothing is connected to the machine's own network.

    The round trip is that between any two hosts. With no `link`, nothing limits the rate.
    """
    switch = f"{name}-{os.getpid()}"
    hosts = [Host(f"{switch}-{number}", f"10.74.70.{number + 1}") for number in range(count)]
    with ExitStack() as stack:
        for namespace in (switch, *(host.namespace for host in hosts)):
            _run(f"ip netns add {namespace}")
            stack.callback(_run, f"ip netns delete {namespace}")
        _run(f"ip -n {switch} link add switch up type bridge")
        if round_trip_ms:  # the usual 10 packets would make the delay lines stall in a burst
            _run(f"ip netns exec {switch} sysctl -qw net.unix.max_dgram_qlen=4096")
        for number, host in enumerate(hosts):
            own, port = host.namespace, f"port{number}"
            pair = f"{port} mtu {mtu} type veth peer name eth0 mtu {mtu} netns {own}"
            _run(f"ip -n {switch} link add {pair}")
            bridge = "switch"
            if round_trip_ms:  # there and back, a packet passes two hosts' lines twice
                bridge = stack.enter_context(_delay_line(switch, number, round_trip_ms / 4))
            _run(f"ip -n {switch} link set {port} master {bridge} up")
            _run(f"ip -n {own} address add {host.address}/24 dev eth0")
            for device in ("lo", "eth0"):
                _run(f"ip -n {own} link set {device} up")
            if link:
                shape(host, link)
        yield hosts


def shape(host: Host, link: str) -> None:
    """Sets the rate and the queue of the host's link, in both directions."""
    switch, _, number = host.namespace.rpartition("-")
    for namespace, device in ((switch, f"port{number}"), (host.namespace, "eth0")):
        _run(f"tc -n {namespace} qdisc replace dev {device} root tbf {link}")


@contextmanager
def cut(routes: Iterable[tuple[Host, Host]], verdict: str = "drop") -> Iterator[None]:
    """For the block, what the first host of each pair sends to the second meets nft's `verdict`.

    That happens where it arrives, since a sender's own firewall would tell the sender.
    """
    senders: dict[Host, list[str]] = {}
    for sender, receiver in routes:
        senders.setdefault(receiver, []).append(sender.address)
    with ExitStack() as stack:
        for receiver, addresses in senders.items():
            nft = f"ip netns exec {receiver.namespace} nft"
            rule = f"ip saddr {{ {', '.join(addresses)} }} {verdict}"
            chain = f"chain in {{ type filter hook input priority 0; {rule}; }}"
            _run(f"{nft} table ip cut {{ {chain}; }}")
            stack.callback(_run, f"{nft} delete table ip cut")
        yield


def payload_rate(link: str, mtu: int) -> float:
    """The bytes a second that TCP can carry on such a link."""
    count, prefix = re.findall(r"rate (\d+)([mg])bit", link)[0]
    bits = int(count) * {"m": 1e6, "g": 1e9}[prefix]
    return bits / 8 * (mtu - _TCP_AND_IP_BYTES) / (mtu + _ETHERNET_BYTES)


def enter(host: Host) -> None:
    """Moves this thread, and all that it starts, to the host."""
    with Path("/run/netns", host.namespace).open() as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"cannot enter {host.namespace}")


@contextmanager
def _delay_line(switch: str, number: int, milliseconds: float) -> Iterator[str]:
    """Gives a bridge that is that far from the switch, each way. It needs no netem."""
    bridge, near, far = f"bridge{number}", f"near{number}", f"far{number}"
    _run(f"ip -n {switch} link add {bridge} up type bridge")
    for tap, master in ((near, bridge), (far, "switch")):
        _run(f"ip -n {switch} tuntap add {tap} mode tap")
        _run(f"ip -n {switch} link set {tap} master {master} txqueuelen 10000 up")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        hub, log = folder / "hub", folder / "log"
        output = stack.enter_context(log.open("w"))
        for command, is_ready in (
            (f"vde_switch --hub --tap {near} --sock {hub}", (hub / "ctl").exists),
            (f"wirefilter -v {hub}:tap://{far} -d {milliseconds:g}", lambda: _is_up(switch, far)),
        ):
            # Each ends with its input, and so with this process.
            words = ["ip", "netns", "exec", switch, *command.split()]
            process = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=output, stderr=output)
            stack.enter_context(process)
            stack.callback(process.kill)
            deadline = time.monotonic() + _START_SECONDS
            while not is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"`{command}` did not start:\n{log.read_text()}")
                time.sleep(0.01)
        yield bridge


def _is_up(namespace: str, device: str) -> bool:
    return b"LOWER_UP" in subprocess.check_output(["ip", "-n", namespace, "link", "show", device])


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)
