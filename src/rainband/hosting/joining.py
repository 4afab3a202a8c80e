"""Runs a joined machine's workers and its server, until it is told to leave."""

import os
import queue
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from rainband.calls import admission
from rainband.calls.connection import Connection
from rainband.disk.writing import write_atomically
from rainband.errors import AuthError, RainbandError, UnreachableError
from rainband.hosting.membership import Membership
from rainband.hosting.supervisor import Command, Supervisor
from rainband.node.confining import NO_LANDLOCK, ConfinementFlags
from rainband.node.gpus import find_gpus, spread_over_gpus
from rainband.rpc.address import SERVER_PORT, Address, reachable_host
from rainband.rpc.certificates import new_key
from rainband.rpc.channels import bind_fault
from rainband.text import counted

_START_SECONDS = 300.0


@dataclass(frozen=True)
class Offer:
    """What the machine brings to the cluster."""

    workers: int | None
    """None is one for each GPU, or one for the CPUs."""
    has_server: bool
    port: int | None
    advertise: str | None
    work_dir: Path | None
    confinement: ConfinementFlags
    installs: bool


class JoinedMachine:
    def __init__(
        self, membership: Membership, name: str, coordinator: Address, tell: Callable[[str], None]
    ) -> None:
        self._membership, self._name, self._tell = membership, name, tell
        self._coordinator = coordinator

    def serve(self, offer: Offer, on_ready: Callable[[str], None]) -> None:
        """Returns after a `KeyboardInterrupt`, once the work has been handed over."""
        membership, deaths = self._membership, queue.SimpleQueue[str]()
        with ExitStack() as cleanup:
            connection = cleanup.enter_context(closing(membership.connect()))
            workers = self._plan_workers(offer)
            server = self._plan_server(offer, connection) if offer.has_server else {}
            if not (workers or server):
                raise RainbandError("with no worker and no server, this machine has nothing to do")
            logs = membership.folder / "logs"
            supervisor = Supervisor(self._named(server | workers), self._environment(), logs)
            cleanup.callback(supervisor.kill_all)
            try:
                supervisor.start(lambda: _attached(connection), _START_SECONDS)
                supervisor.watch(deaths.put)
                on_ready(counted(len(workers), "worker") + " and a server" * bool(server))
                while death := deaths.get():
                    self._check_membership()
                    self._tell(death)
            except KeyboardInterrupt:
                with suppress(OSError):  # the same Ctrl-C may have ended our reader
                    self._tell("handing the work over; press Ctrl-C again to skip it")
                # The last worker of a run needs a server to save it.
                supervisor.let_leave(workers)
                supervisor.let_leave(server)

    def _plan_workers(self, offer: Offer) -> dict[str, Command]:
        count = max(find_gpus()[0], 1) if offer.workers is None else offer.workers
        devices, warning = spread_over_gpus(count, None)
        if warning:
            self._tell(warning)
        folder = ["--work-dir", str(offer.work_dir)] if offer.work_dir else []
        folder += offer.confinement.for_worker(self._membership.folder)
        folder += [] if offer.installs else ["--no-install"]
        if devices and offer.confinement.admins_only:
            self._tell(NO_LANDLOCK)
        return {
            f"{self._name}-worker-{index}": ("rainband_worker", ["--device", device, *folder])
            for index, device in enumerate(devices)
        }

    def _plan_server(self, offer: Offer, connection: Connection) -> dict[str, Command]:
        coordinator = self._membership.head.address
        host = bound = coordinator.host
        if not coordinator.is_loopback:
            host = reachable_host(coordinator)
            bound = "::" if ":" in host else "0.0.0.0"
        with _listen(bound, offer.port) as port:
            listen = Address(*port.getsockname()[:2])
            public = Address.parse(offer.advertise or str(Address(host, listen.port)), listen.port)
            key, public_key = new_key()
            certificate = admission.certify(connection, port, public, public_key)
        if not certificate:
            self._tell(
                f"the coordinator cannot reach this machine at {public}, so it runs no server; "
                "for one, open that port or give --advertise"
            )
            return {}
        flags = ["--listen", str(listen)]
        if offer.advertise:  # without it, the server follows the machine's address
            flags += ["--advertise", str(public)]
        for flag, name, data in (("cert", "server.pem", certificate), ("key", "server.key", key)):
            write_atomically(path := self._membership.folder / name, [data], mode=0o600)
            flags += [f"--tls-{flag}", str(path)]
        return {f"{self._name}-server": ("rainband_ps", flags)}

    def _named(self, commands: dict[str, Command]) -> dict[str, Command]:
        return {
            name: (module, ["--coordinator", str(self._coordinator), "--name", name, *flags])
            for name, (module, flags) in commands.items()
        }

    def _environment(self) -> dict[str, str]:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("RAINBAND_")}
        own = {"TOKEN_FILE": self._membership.token_file, "TLS_CA": self._membership.tls_ca}
        own["HEAD_FILE"] = self._membership.head_file
        return inherited | {f"RAINBAND_{name}": str(path) for name, path in own.items()}

    def _check_membership(self) -> None:
        with suppress(UnreachableError):
            if self._membership.machine_name() is None:
                raise AuthError(
                    "this machine's credential has been revoked; it needs a new invitation"
                )


def _attached(connection: Connection) -> list[str]:
    with suppress(UnreachableError):
        return list(admission.describe_caller(connection).machine.nodes)
    return []


def _listen(host: str, port: int | None) -> socket.socket:
    """By default on the usual port, and on any other if that is taken."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, SERVER_PORT if port is None else port), family=family)
    except OSError as error:
        if port is None:
            return _listen(host, 0)
        raise RainbandError(
            f"cannot listen on {Address(host, port)}: {bind_fault(error)}"
        ) from None
