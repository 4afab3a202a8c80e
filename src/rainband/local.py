"""The embedded cluster: the three services as child processes, on loopback."""

import contextlib
import os
import secrets
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Self

import psutil

from rainband.client import Client
from rainband.errors import RainbandError, SpecError, UnreachableError
from rainband.node.child import Child
from rainband.node.gpus import spread_over_gpus
from rainband.node.machine import require_linux
from rainband.rpc import passes
from rainband.security import Security

_HOST = "127.0.0.1"
_POLL_SECONDS = 0.03
_STEADY_SECONDS = 10.0
"""A child that lived this long is restarted at once; others wait longer each time, up to this."""
_ENDING_SECONDS = 22.0
"""A little more than a trainer may take over its threads, `atexit` functions and open files."""


class LocalCluster:
    """A coordinator, parameter servers and workers on this machine, ready when this returns.

    `state` is the coordinator's folder, and holds each service's log under `logs/`; by default
    it is temporary. A service that dies is started again unless `restart` is false, and
    `on_notice` is told either way, from another thread. Nothing outlives this process.
    Workers are spread over the machine's GPUs, unless `gpus_per_worker` is 0. By default the
    coordinator has a free `port` and a random `token`. `weights_dir` and `tensorboard` are its
    flags of those names. With `http_port`, where 0 is any free one, it serves the web console.
    """

    def __init__(
        self,
        workers: int = 1,
        servers: int = 1,
        state: str | os.PathLike[str] | None = None,
        *,
        gpus_per_worker: int | None = None,
        port: int = 0,
        http_port: int | None = None,
        token: str | None = None,
        weights_dir: str | os.PathLike[str] | None = None,
        tensorboard: str | os.PathLike[str] | None = None,
        restart: bool = True,
        start_timeout: float = 120.0,
        on_notice: Callable[[str], None] | None = None,
    ) -> None:
        require_linux("a cluster on this machine")
        if min(workers, servers) < 0:
            raise SpecError(f"a cluster cannot have {workers} workers and {servers} servers")
        self.token = token or secrets.token_urlsafe(32)
        self._restart = restart
        self._on_notice = on_notice
        devices, warning = spread_over_gpus(workers, gpus_per_worker)
        if warning and on_notice:
            on_notice(warning)
        elif warning:
            warnings.warn(warning, stacklevel=2)
        self._children: dict[str, Child] = {}
        self._closing = threading.Event()
        self._cleanup = contextlib.ExitStack()
        self._cwd = Path.cwd()
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("RAINBAND_")}
        self._environment = inherited | {"RAINBAND_TOKEN": self.token}
        for name, folder in (("WEIGHTS_DIR", weights_dir), ("TENSORBOARD", tensorboard)):
            if folder:
                self._environment[f"RAINBAND_{name}"] = os.fspath(folder)
        try:
            if state is None:
                state = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rainband-"))
            self.state = Path(state).absolute()
            self.logs = self.state / "logs"
            self._scratch = self.state / "scratch"
            self._port = self._reserve(port)
            self._http_port = None if http_port is None else self._reserve(http_port)
            self.address = f"{_HOST}:{self._port}"
            self._commands = self._plan(devices, servers)
            self._start(start_timeout)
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
        return {name: child.pid for name, child in self._children.items()}

    def client(self) -> Client:
        """A new client of this cluster, whatever the `RAINBAND_*` variables say."""
        return Client(self.address, security=Security(token=self.token))

    def console_link(self) -> str:
        """Signs in whoever opens it within the hour."""
        if self._http_port is None:
            raise SpecError("this cluster has no console; start it with http_port=0")
        key = passes.issue(self.token, passes.LINK, time.time())
        return f"http://{_HOST}:{self._http_port}/?key={key}"

    def close(self) -> None:
        """Kills the services, once the trainers have closed their files.

        Pause a run first to keep what it did since its last checkpoint.
        """
        self._closing.set()
        self._cleanup.close()

    def _reserve(self, port: int) -> int:
        holder = self._cleanup.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            holder.bind((_HOST, port))
        except (OSError, OverflowError) as error:
            reason = getattr(error, "strerror", error)
            raise RainbandError(f"cannot listen on {_HOST}:{port}: {reason}") from None
        port = int(holder.getsockname()[1])
        # Linux lets the coordinator listen beside a socket that does not, and meanwhile gives the
        # port to no one who asks for any free one, even during a restart. Others refuse to share.
        if sys.platform != "linux":
            holder.close()
        return port

    def _plan(self, devices: list[str], servers: int) -> dict[str, tuple[str, list[str]]]:
        nodes: dict[str, tuple[str, list[str]]] = {}
        for index in range(servers):
            nodes[f"server-{index}"] = "rainband_ps", []
        for index, device in enumerate(devices):
            own = ["--device", device, "--work-dir", str(self._scratch)]
            nodes[f"worker-{index}"] = "rainband_worker", own
        flags = ["--listen", self.address, "--state", str(self.state)]
        if self._http_port:
            flags += ["--http", f"{_HOST}:{self._http_port}"]
        return {"coordinator": ("rainband_coordinator", flags)} | {
            name: (module, ["--coordinator", self.address, "--name", name, *own])
            for name, (module, own) in nodes.items()
        }

    def _start(self, timeout: float) -> None:
        self.state.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.logs.mkdir(exist_ok=True)
        self._scratch.mkdir(exist_ok=True)
        self._cleanup.callback(shutil.rmtree, self._scratch, ignore_errors=True)
        self._cleanup.callback(self._kill_all)
        self._cleanup.callback(self._end_trainers)
        for name in self._commands:
            self._spawn(name)
        self._wait_until_ready(timeout)
        supervisor = threading.Thread(target=self._supervise, daemon=True)
        supervisor.start()
        self._cleanup.callback(supervisor.join)

    def _spawn(self, name: str) -> None:
        module, flags = self._commands[name]
        log = self.logs / f"{name}.log"
        self._children[name] = Child(module, flags, self._environment, self._cwd, log)

    def _end_trainers(self) -> None:
        """Lets the model file's code end as a script would, even in the middle of a run."""
        trainers: list[psutil.Process] = []
        for name, child in self._children.items():
            with contextlib.suppress(psutil.Error):
                if name.startswith("worker") and not child.has_exited():
                    for spawner in psutil.Process(child.pid).children():
                        trainers += spawner.children()
        if trainers:
            self._children["coordinator"].kill()  # or it would have others take their place
        for trainer in trainers:
            with contextlib.suppress(psutil.Error):
                trainer.send_signal(signal.SIGHUP)
        deadline = time.monotonic() + _ENDING_SECONDS
        for trainer in trainers:
            with contextlib.suppress(psutil.Error):
                while trainer.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.005)

    def _kill_all(self) -> None:
        # All die before any is waited for, the coordinator first, so that it sees no node fail.
        dying = [(child, child.kill()) for child in self._children.values()]
        for child, descendants in dying:
            child.reap(descendants)

    def _wait_until_ready(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        missing = set(self._children)
        with Client(self.address, security=Security(token=self.token), patience=0) as client:
            while True:
                # Not by gRPC, whose back-off after a refusal would add to every start.
                if "coordinator" not in missing or self._is_listening():
                    with contextlib.suppress(UnreachableError):
                        missing -= {"coordinator", *(node.name for node in client.nodes())}
                if not missing:
                    return
                for name, child in self._children.items():
                    if child.has_exited():
                        raise RainbandError(f"{name} did not start: {child.cause_of_death()}")
                if time.monotonic() > deadline:
                    raise RainbandError(
                        f"{', '.join(sorted(missing))} did not start within {timeout:g} s"
                    )
                time.sleep(_POLL_SECONDS)

    def _is_listening(self) -> bool:
        with socket.socket() as probe:
            probe.settimeout(1)
            return probe.connect_ex((_HOST, self._port)) == 0

    def _supervise(self) -> None:
        delays = dict.fromkeys(self._children, 0.0)
        due: dict[str, float] = {}  # the dead, and when to start them again
        while not self._closing.wait(3 * _POLL_SECONDS):
            for name, child in list(self._children.items()):
                now = time.monotonic()
                if name not in due and child.has_exited():
                    child.reap(child.kill())
                    if now - child.started_at > _STEADY_SECONDS:
                        delays[name] = 0.0
                    due[name] = now + delays[name] if self._restart else float("inf")
                    delays[name] = min(2 * delays[name] + 0.25, _STEADY_SECONDS)
                    plan = "; starting it again" if self._restart else ""
                    self._notify(f"{name} died: {child.cause_of_death()}{plan}")
                if name in due and now >= due[name]:
                    try:
                        self._spawn(name)
                        del due[name]
                    except OSError as error:
                        due[name] = now + _STEADY_SECONDS
                        self._notify(f"cannot start {name} again: {error}")

    def _notify(self, text: str) -> None:
        if self._on_notice:
            self._on_notice(text)
