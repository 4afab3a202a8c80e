"""The process that trainers are forked from, so that each starts with torch already imported.

It never opens a gRPC channel, starts a thread pool or touches a GPU, which is what makes forking
it safe, and it runs none of the user's code. Over its socket it takes a trainer's control socket
and output pipe, and answers with the trainer's process id and later its exit code. If the agent
dies, it kills the trainer and removes the run's code.

A trainer whose run has variables or packages of its own must import everything anew. Once it is
confined, it therefore starts this module again in its own place.
"""

import fcntl
import os
import select
import signal
import site
import socket
import struct
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from rainband.node.machine import ask_for_huge_pages, import_for_good, keep_freed_memory
from rainband_worker.agent.folders import remove_abandoned
from rainband_worker.process import confinement
from rainband_worker.process.ending import disown_finalizers, wind_down
from rainband_worker.process.settings import Settings

MODULE = "rainband_worker.agent.spawner"
NUMBER = struct.Struct("i")
_AFRESH = "afresh"


def main(agent: socket.socket) -> None:
    # These are for the agent and the trainer, which each know how to leave in good order.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    _get_ready()
    disown_finalizers()
    with suppress(ConnectionError):
        while descriptors := socket.recv_fds(agent, 1, 2)[1]:
            tether, held = os.pipe()
            if (pid := os.fork()) == 0:
                agent.close()
                _become_trainer(tether, held, *descriptors)
            with suppress(OSError):
                os.setpgid(pid, pid)
            for descriptor in (tether, *descriptors):
                os.close(descriptor)
            try:
                agent.sendall(NUMBER.pack(pid))
                _await_either_end(agent, pid)
            finally:
                kill_group(pid)  # with whatever it started
                os.close(held)
            agent.sendall(NUMBER.pack(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))


def kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _get_ready() -> None:
    keep_freed_memory()
    ask_for_huge_pages()
    # A trainer would otherwise import the last two, at its first optimizer and its first channel.
    import_for_good("rainband_worker.process.main", "torch._dynamo", "grpc._channel")


def _await_either_end(agent: socket.socket, pid: int) -> None:
    """The agent sends nothing while a trainer runs, so a readable socket means that it died."""
    while not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if select.select([agent], [], [], 0.05)[0]:
            return


def _die_with_spawner(tether: int, held: int) -> None:
    """The kernel kills this process group, whatever it is busy with, when the pipe's other end
    closes. The spawner's death does that, and needs nobody to survive it."""
    fcntl.fcntl(tether, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(tether, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(tether, fcntl.F_SETFL, os.O_ASYNC)
    os.close(held)  # only now, in case the spawner is dead already


def _clear_up_after(agent_pid: int, work_dir: Path | None) -> None:
    while os.getppid() == agent_pid:  # its socket may close a moment before its lock
        time.sleep(0.01)
    remove_abandoned(work_dir)


def _become_trainer(tether: int, held: int, control: int, output: int) -> NoReturn:
    with _ending_the_process():
        os.setpgid(0, 0)
        _die_with_spawner(tether, held)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        connection = Connection(control)
        settings = Settings.from_json(connection.recv_bytes())
        if settings.confinement:  # before any thread is started, since those would stay free
            confinement.confine(settings.confinement)
        if settings.environment and not settings.installs:
            for descriptor in (tether, control):
                os.set_inheritable(descriptor, True)
            # Every account can read a command line.
            bare = replace(settings, environment=replace(settings.environment, variables={}))
            arguments = _AFRESH, str(control), bare.to_json()
            command = [sys.executable, "-PBu", "-m", MODULE, *arguments]
            os.execve(sys.executable, command, settings.environment.for_process())
        _train(settings, connection)


def _start_afresh(control: int, settings: Settings) -> NoReturn:
    with _ending_the_process():
        if settings.confinement:
            confinement.remember(settings.confinement)
        if settings.environment and settings.environment.requires:
            site.addsitedir(str(settings.environment.packages))  # for its `.pth` files
        _get_ready()
        _train(settings, Connection(control))


def _train(settings: Settings, control: Connection) -> NoReturn:
    from rainband_worker.process.main import run_trainer

    os.set_inheritable(control.fileno(), False)
    run_trainer(settings, control)
    wind_down()
    os._exit(0)


@contextmanager
def _ending_the_process() -> Iterator[None]:
    try:
        yield
    except BaseException:
        traceback.print_exc()
        os._exit(1)


if __name__ == "__main__":
    if sys.argv[1] == _AFRESH:
        _start_afresh(int(sys.argv[2]), Settings.from_json(sys.argv[3]))
    main(socket.socket(fileno=int(sys.argv[1])))
    _clear_up_after(int(sys.argv[2]), Path(sys.argv[3]) if sys.argv[3] else None)
    os._exit(0)  # tearing torch down takes most of a second
