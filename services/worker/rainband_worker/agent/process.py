"""The agent's handles on its spawner and on a trainer."""

import os
import selectors
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from rainband.node.gpus import only_this_gpu
from rainband.v1.node_pb2 import AttachRequest, TrainerExit
from rainband.v1.run_pb2 import Failure
from rainband_worker.agent.spawner import MODULE, NUMBER, kill_group
from rainband_worker.process import ending

_SECRETS = ("RAINBAND_TOKEN", "RAINBAND_TOKEN_FILE", "RAINBAND_INVITATION", "RAINBAND_HEAD_FILE")
_FROZEN_SECONDS = 5.0
_INTERRUPT_SECONDS = 1.0
_ENDING_SECONDS = ending.THREAD_SECONDS + ending.ATEXIT_SECONDS + ending.FILE_SECONDS + 1


class Spawner:
    def __init__(self, device: str, work_dir: Path | None) -> None:
        self.socket, theirs = socket.socketpair()
        # A trainer gets its run's own credential, and the user's code might print its environment.
        environment = {key: value for key, value in os.environ.items() if key not in _SECRETS}
        # gRPC's fork handlers can hang a process that forks loaders, which never use gRPC.
        environment["GRPC_ENABLE_FORK_SUPPORT"] = "0"
        # Or else a set of strings, such as of class names, would have its own order on each worker.
        environment["PYTHONHASHSEED"] = "0"
        environment |= only_this_gpu(device)
        arguments = theirs.fileno(), os.getpid(), work_dir or ""
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-PBu", "-m", MODULE, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                env=environment,
                pass_fds=[theirs.fileno()],
                process_group=0,  # so that it is there to clear up if the agent's group is killed
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        self.socket.close()
        self._process.kill()
        self._process.wait()


class TrainerProcess:
    def __init__(self, spawner: Spawner, on_output: Callable[[bytes], None]) -> None:
        self._spawner, self._on_output = spawner, on_output
        control, their_control = socket.socketpair()
        self._output, their_output = os.pipe()
        os.set_blocking(self._output, False)
        with their_control, suppress(ConnectionError):  # a dead spawner shows in `poll`
            socket.send_fds(spawner.socket, [b"."], [their_control.fileno(), their_output])
        os.close(their_output)
        self._control = Connection(control.detach())
        self._selector = selectors.DefaultSelector()
        for source in (spawner.socket, self._output, self._control):
            self._selector.register(source, selectors.EVENT_READ)
        self.pid: int | None = None
        """None while the spawner is still importing torch."""
        self.news: list[AttachRequest] = []
        """What it has said for the coordinator. The agent takes it out."""
        self._report: TrainerExit | None = None
        self._running_at = time.monotonic()
        self._deadline: float | None = None
        """By which it must have ended, once it has been interrupted or has made its report."""

    def send(self, message: bytes) -> None:
        with suppress(ConnectionError):
            self._control.send_bytes(message)

    def interrupt(self) -> None:
        """Makes it drop its work in hand and end. It is killed if it does not respond."""
        if self.pid is not None and self._deadline is None:
            self._deadline = time.monotonic() + _INTERRUPT_SECONDS
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGHUP)

    def kill(self) -> None:
        if self.pid is not None:
            kill_group(self.pid)

    def poll(self, timeout: float) -> TrainerExit | None:
        """Passes output on, and gives the outcome once the trainer has ended."""
        ready = {key.fileobj for key, _ in self._selector.select(timeout)}
        self._read_output()
        if self._control in ready:
            self._read_report()
        if self._spawner.socket in ready:
            try:
                (number,) = NUMBER.unpack(self._spawner.socket.recv(NUMBER.size))
            except (ConnectionError, struct.error):
                self.kill()
                self._spawner.close()
                return _failed("the process that starts trainers died; see the worker's log")
            if self.pid is not None:
                return self._outcome(number)
            self.pid = number
        if self._is_frozen():
            self._report = _failed(f"the trainer was stopped for over {_FROZEN_SECONDS:.0f} s")
            self.kill()
        if self._deadline is not None and time.monotonic() > self._deadline:
            self.kill()
        return None

    def close(self) -> None:
        self._selector.close()
        self._control.close()
        os.close(self._output)

    def _read_output(self) -> None:
        with suppress(BlockingIOError, KeyError):
            if data := os.read(self._output, 1 << 16):
                self._on_output(data)
            else:
                self._selector.unregister(self._output)

    def _read_report(self) -> None:
        with suppress(EOFError, OSError):
            said = AttachRequest.FromString(self._control.recv_bytes())
            if not said.HasField("exit"):
                self.news.append(said)
                return
            self._report = said.exit
            self._deadline = time.monotonic() + _ENDING_SECONDS
        self._selector.unregister(self._control)

    def _outcome(self, code: int) -> TrainerExit:
        while self._control in self._selector.get_map() and self._control.poll():
            self._read_report()
        if self._report is not None:
            return self._report
        return _failed(ending.death_of("the trainer", code))

    def _is_frozen(self) -> bool:
        with suppress(psutil.Error):
            if self.pid is None or psutil.Process(self.pid).status() != psutil.STATUS_STOPPED:
                self._running_at = time.monotonic()
        return self._report is None and time.monotonic() - self._running_at > _FROZEN_SECONDS


def _failed(message: str) -> TrainerExit:
    return TrainerExit(failure=Failure(message=message))
