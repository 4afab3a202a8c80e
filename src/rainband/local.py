"""The embedded cluster: the three services as child processes."""

import contextlib
import os
import secrets
import shutil
import signal
import socket
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, Self

import psutil

from rainband import stores
from rainband.client import Client
from rainband.errors import RainbandError, SpecError, UnreachableError
from rainband.hosting.supervisor import Command, Supervisor
from rainband.node.confining import ConfinementFlags
from rainband.node.gpus import spread_over_gpus
from rainband.node.machine import require_linux
from rainband.rpc import passes, tokens
from rainband.rpc.address import COORDINATOR_PORT, SERVER_PORT, Address
from rainband.security import Security

_HOST = "127.0.0.1"
_INNER = {"0.0.0.0": _HOST, "::": "::1"}
"""How this machine reaches what listens on every interface."""
_ENDING_SECONDS = 22.0
"""A little more than a trainer may take over its threads, `atexit` functions and open files."""


class LocalCluster:
    """A coordinator, parameter servers and workers on this machine, ready when this returns.

    `state` is the coordinator's folder, and holds each service's log under `logs/`; by default
    it is temporary. A service that dies is started again unless `restart` is false, and
    `on_notice` is told either way, from another thread. Nothing outlives this process.
    Workers are spread over the machine's GPUs, unless `gpus_per_worker` is 0. By default the
    coordinator has a free `port` and a random `token`. `weights_dir`, `tensorboard`, `mirror` and
    `restore` are its flags of those names, and `install=False` is the workers' `--no-install`.
    With `http_port`, where 0 is any free one, it serves the web console.

    It is on loopback, unless `listen` gives a HOST:PORT in place of `port`. It then has TLS with a
    CA of its own, and other machines can be invited. They reach it at the host `advertise`.

    The code of users who are not admins is confined. It cannot read the state, the credentials or
    the paths in `hide`. Where the system cannot confine it, it waits, unless `allow_unconfined`.
    """

    def __init__(
        self,
        workers: int = 1,
        servers: int = 1,
        state: str | os.PathLike[str] | None = None,
        *,
        gpus_per_worker: int | Literal["auto"] | None = None,
        port: int = 0,
        listen: str | None = None,
        advertise: str | None = None,
        http_port: int | None = None,
        token: str | None = None,
        weights_dir: str | os.PathLike[str] | None = None,
        tensorboard: str | os.PathLike[str] | None = None,
        mirror: str | os.PathLike[str] | None = None,
        restore: str | os.PathLike[str] | None = None,
        install: bool = True,
        hide: Sequence[str | os.PathLike[str]] = (),
        allow_unconfined: bool = False,
        restart: bool = True,
        start_timeout: float = 120.0,
        on_notice: Callable[[str], None] | None = None,
    ) -> None:
        require_linux("a cluster on this machine")
        if min(workers, servers) < 0:
            raise SpecError(f"a cluster cannot have {workers} workers and {servers} servers")
        self.token = token or secrets.token_urlsafe(32)
        if advertise and not listen:
            raise SpecError("--advertise is for a cluster that has --listen")
        devices, warning = spread_over_gpus(workers, gpus_per_worker)
        if warning and on_notice:
            on_notice(warning)
        elif warning:
            warnings.warn(warning, stacklevel=2)
        self._cleanup = contextlib.ExitStack()
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("RAINBAND_")}
        environment = inherited | {"RAINBAND_TOKEN": tokens.for_nodes(self.token)}
        self._confinement = ConfinementFlags(list(map(Path, hide)), allow_unconfined)
        for name, folder in (("WEIGHTS_DIR", weights_dir), ("TENSORBOARD", tensorboard)):
            if folder:
                environment[f"RAINBAND_{name}"] = os.fspath(folder)
        environment |= {} if install else {"RAINBAND_NO_INSTALL": "1"}
        copies = {"RAINBAND_MIRROR": mirror, "RAINBAND_RESTORE": restore}
        own = {name: stores.as_url(place) for name, place in copies.items() if place}
        for url in own.values():
            stores.locate(url)  # raises if the store is unknown
        stores.check_local(state or "")
        try:
            if state is None:
                state = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rainband-"))
            self.state = Path(state).absolute()
            self.logs = self.state / "logs"
            self._scratch = self.state / "scratch"
            wanted = Address.parse(listen) if listen else Address(_HOST, port)
            self._listen = self._reserve(wanted)
            self._http = None
            if http_port is not None:
                self._http = self._reserve(Address(wanted.host, http_port))
            self._inner = replace(self._listen, host=_INNER.get(wanted.host, wanted.host))
            self.address = str(self._inner)
            self.state.mkdir(mode=0o700, parents=True, exist_ok=True)
            if restore:  # here, since the head's certificate needs the CA
                from rainband.hosting import restoring  # its cryptography is slow to import

                restoring.restore(restore, self.state, self.token)
            self._public_host, self._security = _HOST, Security(self.token)
            if listen:
                self._open_up(advertise)
            coordinators = {"coordinator": own | {"RAINBAND_TOKEN": self.token}}
            plan = self._plan(devices, servers)
            self._supervisor = Supervisor(plan, environment, self.logs, coordinators)
            self._start(start_timeout)
            self._supervisor.watch(on_notice or (lambda text: None), restart)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise RainbandError(f"cannot start the embedded cluster: {error}") from None
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def pids(self) -> dict[str, int]:
        """By name: `coordinator`, `server-0`, `worker-0` and so on. A restart changes one."""
        return {name: child.pid for name, child in self._supervisor.children.items()}

    @property
    def tls_ca(self) -> Path | None:
        """With `listen`, the CA that its callers must trust."""
        return self._security.tls_ca

    def client(self) -> Client:
        """A new client of this cluster, whatever the `RAINBAND_*` variables say."""
        return Client(self.address, security=Security(self.token, tls_ca=self.tls_ca))

    def console_link(self) -> str:
        """Signs in the first to open it, within the hour."""
        if self._http is None:
            raise SpecError("this cluster has no console; start it with http_port=0")
        scheme, key = "https" if self.tls_ca else "http", passes.issue(self.token, time.time())
        return f"{scheme}://{Address(self._public_host, self._http.port)}/?key={key}"

    def close(self) -> None:
        """Kills the services, once the trainers have closed their files.

        Pause a run first to keep what it did since its last checkpoint.
        """
        self._cleanup.close()

    def _reserve(self, address: Address) -> Address:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        reserved = self._cleanup.enter_context(socket.socket(family))
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            reserved.bind((address.host, address.port))
        except (OSError, OverflowError) as error:
            reason = getattr(error, "strerror", error)
            raise RainbandError(f"cannot listen on {address}: {reason}") from None
        address = Address(address.host, reserved.getsockname()[1])
        # Linux lets the coordinator listen beside a socket that does not, and meanwhile gives the
        # port to no one who asks for any free one, even during a restart. Others refuse to share.
        if sys.platform != "linux":
            reserved.close()
        return address

    def _open_up(self, advertise: str | None) -> None:
        from rainband.hosting import head  # its cryptography is slow to import

        self._public_host = head.public_host(self._listen, advertise)
        self._security = head.certify(self.state / "tls", self._public_host, self._listen)

    def _plan(self, devices: list[str], servers: int) -> dict[str, Command]:
        tls = self._security
        trust = ["--tls-ca", str(tls.tls_ca)] if tls.tls_ca else []
        shown = trust and [*trust, "--tls-cert", str(tls.tls_cert), "--tls-key", str(tls.tls_key)]
        nodes: dict[str, Command] = {}
        for index in range(servers):
            # Firewalls are opened for the usual ports.
            port = SERVER_PORT if (index, self._listen.port) == (0, COORDINATOR_PORT) else 0
            own = ["--listen", str(Address(self._listen.host, port)), "--advertise"]
            own.append(str(Address(self._public_host, 0)).removesuffix(":0"))
            nodes[f"server-{index}"] = "rainband_ps", shown and [*shown, *own]
        confining = self._confinement.for_worker(self.state)
        for index, device in enumerate(devices):
            own = ["--device", device, "--work-dir", str(self._scratch), *confining]
            nodes[f"worker-{index}"] = "rainband_worker", [*trust, *own]
        flags = ["--listen", str(self._listen), "--state", str(self.state)]
        flags += shown and [*shown, "--tls-ca-key", str(tls.tls_ca_key)]
        flags += ["--http", str(self._http)] if self._http else []
        return {"coordinator": ("rainband_coordinator", flags)} | {
            name: (module, ["--coordinator", self.address, "--name", name, *own])
            for name, (module, own) in nodes.items()
        }

    def _start(self, timeout: float) -> None:
        self._scratch.mkdir(exist_ok=True)
        self._cleanup.callback(shutil.rmtree, self._scratch, ignore_errors=True)
        self._cleanup.callback(self._supervisor.kill_all)
        self._cleanup.callback(self._end_trainers)
        self._cleanup.callback(self._supervisor.stop_watching)
        security = Security(self.token, tls_ca=self.tls_ca)
        with Client(self.address, security=security, patience=0) as client:
            self._supervisor.start(lambda: self._list_ready(client), timeout)

    def _list_ready(self, client: Client) -> list[str]:
        # Not by gRPC, whose back-off after a refusal would add to every start.
        with contextlib.suppress(OSError, UnreachableError):
            socket.create_connection((self._inner.host, self._inner.port), 1).close()
            return ["coordinator", *(node.name for node in client.nodes() if not node.machine)]
        return []

    def _end_trainers(self) -> None:
        """Lets the model file's code end as a script would, even in the middle of a run."""
        trainers: list[psutil.Process] = []
        for name, child in self._supervisor.children.items():
            with contextlib.suppress(psutil.Error):
                if name.startswith("worker") and not child.has_exited():
                    for spawner in psutil.Process(child.pid).children():
                        trainers += spawner.children()
        if trainers:
            # Or it would have others take their place.
            self._supervisor.children["coordinator"].kill()
        for trainer in trainers:
            with contextlib.suppress(psutil.Error):
                trainer.send_signal(signal.SIGHUP)
        deadline = time.monotonic() + _ENDING_SECONDS
        for trainer in trainers:
            with contextlib.suppress(psutil.Error):
                while trainer.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.005)
