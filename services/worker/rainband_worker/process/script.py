"""The process in which one rank of a torchrun script runs, and its trainer's handle on it.

It is a child of the trainer, so that the script may treat its process as its own: signals reach it
as they would from torchrun, and however it ends, the trainer is there to send its files.
"""

import itertools
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import NamedTuple, NoReturn, SupportsFloat

import numpy as np
import torch

from rainband import hooks
from rainband.errors import ModelError
from rainband.text import encodable
from rainband.trainer.batch_feed import one_number
from rainband.trainer.code import workplace
from rainband.trainer.code.exits import explaining_arguments
from rainband.trainer.code.tracebacks import users_traceback
from rainband.trainer.script import run_as_main
from rainband.trainer.torchrun import backend
from rainband.trainer.torchrun.link import Link
from rainband.trainer.torchrun.steps import Resumption, count_steps
from rainband.v1.node_pb2 import WorkerAssignment
from rainband.v1.run_pb2 import Failure
from rainband_worker.process import frameworks
from rainband_worker.process.assignment import AssignmentFeed
from rainband_worker.process.ending import await_threads, wind_down
from rainband_worker.process.failures import failure_of
from rainband_worker.process.nccl import set_up_nccl
from rainband_worker.process.settings import Settings

_DRAIN_SECONDS, _OUTPUT_SECONDS = 10.0, 0.5
_NEWS_AT_ONCE, _LINE_BYTES = 100, 4_000
_ABANDONED_SECONDS = 3.0
"""For which a collective may stay open once another rank is gone."""
_FILES_CLOCK = 5
"""CLOCK_REALTIME_COARSE, for which Python has no name."""
_ALONE = (
    "the script takes optimizer steps with no process group, so each rank trains a model of its "
    "own; to train one together, call init_process_group and use DistributedDataParallel"
)


class Stepped(NamedTuple):
    time_ns: int
    began_at: int


class Logged(NamedTuple):
    values: dict[str, float]


class Raised(NamedTuple):
    failure: bytes
    is_exit: bool


News = Stepped | Logged | Raised


def fork_scripts(settings: Settings, feed: AssignmentFeed) -> list["ScriptProcess"]:
    """One for each of the seat's ranks, before this process has any thread. They share a folder
    and see all of the group's GPUs, as on one of torchrun's nodes."""
    scripts: list[ScriptProcess] = []
    if devices := feed.current.devices:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(dict.fromkeys(devices))
    for process in range(len(devices) or 1):
        if devices:
            set_up_nccl(devices, process)
        scripts.append(ScriptProcess(settings, process, bool(devices), [feed, *scripts]))
    return scripts


class ScriptProcess:
    """The script waits for `start`."""

    def __init__(
        self,
        settings: Settings,
        process: int,
        has_company: bool,
        inherited: Sequence["AssignmentFeed | ScriptProcess"],
    ) -> None:
        (orders, self._orders), (self.connection, news) = Pipe(duplex=False), Pipe()
        self.process, self.steps, self.next_hold = process, 0, 1
        self.code: int | None = None
        """Its exit code, once `look` has seen it."""
        self.has_hung_up = False
        ends: tuple[int | None, int | None] = os.pipe() if has_company else (None, None)
        self._output, output = ends
        self._relay: threading.Thread | None = None
        self._pid = os.fork()
        if self._pid == 0:
            for each in (*inherited, self):
                each.close()
            if output is not None:
                os.dup2(output, 1)
                os.dup2(output, 2)
            _run(settings, process, orders, news)
        orders.close()
        news.close()
        if output is not None:
            os.close(output)

    def close(self) -> None:
        """In a process that has only inherited it."""
        self._orders.close()
        self.connection.close()

    def start(self, assignment: WorkerAssignment, rank: int, stored: dict[str, int]) -> None:
        """`stored` is for `Resumption`."""
        if self._output is not None:
            self._relay = threading.Thread(target=_label, args=(self._output, rank), daemon=True)
            self._relay.start()
        self.tell(assignment)
        self.connection.send(stored)

    def tell(self, assignment: WorkerAssignment) -> None:
        with suppress(ConnectionError):
            self._orders.send_bytes(assignment.SerializeToString())

    def let_go(self, next_step: int) -> None:
        """It stands still after its first step, and then after the one that it is given."""
        self.next_hold = max(next_step, self.steps + 1)
        with suppress(ConnectionError):
            self.connection.send(self.next_hold)

    def signal(self, number: signal.Signals) -> None:
        if self.code is None:
            os.kill(self._pid, number)

    def look(self) -> Iterator[News]:
        """What it has said since the last call. If it has ended, that is all, and `code` is set."""
        pid, status = os.waitpid(self._pid, os.WNOHANG)
        try:
            for _ in itertools.count() if pid else range(_NEWS_AT_ONCE):
                if not self.connection.poll():
                    break
                yield self.connection.recv()
        except (EOFError, ConnectionError):
            self.has_hung_up = True
        if pid:
            self.code = os.waitstatus_to_exitcode(status)
            if self._relay:
                self._relay.join(_OUTPUT_SECONDS)


def _label(output: int, rank: int) -> None:
    """The ranks of one seat print into the same stream, so each line goes there whole."""
    with open(output, "rb") as lines:
        for line in lines:
            shown = line.rstrip(b"\r\n").rpartition(b"\r")[2]
            os.write(1, b"[rank%d] %s\n" % (rank, shown[:_LINE_BYTES]))


def _run(settings: Settings, process: int, orders: Connection, news: Connection) -> NoReturn:
    code = 1
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        code = _Script(settings, process, AssignmentFeed(orders), news).run()
    except EOFError:
        pass  # it was never started
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


class _Script:
    def __init__(
        self, settings: Settings, process: int, feed: AssignmentFeed, news: Connection
    ) -> None:
        self._settings, self._feed, self._news = settings, feed, news
        self._resumption = Resumption(news.recv())
        self._link = Link(
            lambda: feed.current, process, settings.name, settings.security, self._give_up
        )
        self._steps, self._next_hold = 0, 1
        self._pid, self._lock = os.getpid(), threading.RLock()

    def run(self) -> int:
        """Gives the exit code."""
        feed, link, folder = self._feed, self._link, self._settings.folder
        feed.review = link.review
        feed.start()
        threading.Thread(target=self._die_if_abandoned, daemon=True).start()
        self._prepare()
        try:
            path = workplace.enter(folder, link.spec)
            with explaining_arguments(path.name):
                run_as_main(path, link.spec)
        except BaseException as error:
            self._report(error)
            code = 1
        else:
            link.drain(_DRAIN_SECONDS)
            await_threads()  # one may be writing a snapshot
            code = 0
        wind_down()
        return code

    def _prepare(self) -> None:
        link, assignment = self._link, self._feed.current
        has_gpu = self._settings.device != "cpu" and link.spec.gpus_per_worker != 0
        torch.set_num_threads(assignment.threads)
        torch.default_generator.seed()  # as in a new process, which this one only seems to be
        np.random.seed()
        backend.set_variables(assignment, link)
        backend.install(link, self._settings.folder)
        frameworks.adapt(link.spec.processes, has_gpu)
        count_steps(self._note_step)
        hooks.send_logs_to(self._log)

    def _die_if_abandoned(self) -> None:
        """A script's handler of SIGTERM cannot run while it waits in a collective. One that is
        busy with anything else, such as a last snapshot, keeps all of its time."""
        while not self._feed.current.rank.is_abandoned or self._link.drain(_ABANDONED_SECONDS):
            time.sleep(0.2)
        os.kill(self._pid, signal.SIGKILL)

    def _note_step(self) -> None:
        if os.getpid() != self._pid:
            return
        if not (
            self._steps or self._link.spec.processes == 1 or torch.distributed.is_initialized()
        ):
            print(_ALONE, flush=True)
        self._link.timing.note_step()
        with self._lock:
            self._steps += 1
            self._news.send(
                Stepped(time.clock_gettime_ns(_FILES_CLOCK), self._resumption.conclude())
            )
            if self._steps == self._next_hold:
                self._next_hold = self._news.recv()

    def _log(self, **values: SupportsFloat) -> None:
        numbers = {encodable(name): one_number(name, value) for name, value in values.items()}
        if self._link.rank == 0 and os.getpid() == self._pid:
            self._say(Logged({name: float(number) for name, number in numbers.items()}))

    def _say(self, news: News) -> None:
        with self._lock, suppress(OSError):
            self._news.send(news)

    def _report(self, error: BaseException) -> None:
        failure = failure_of(error, self._settings, self._feed.current)
        if not isinstance(error, SystemExit):
            failure.traceback = users_traceback(error, self._settings.folder)
            print(failure.traceback, end="", file=sys.stderr)
        elif isinstance(error.code, str):
            print(error.code, file=sys.stderr)
        failure.fatal = any(isinstance(each, ModelError) for each in workplace.causes(error))
        self._say(Raised(failure.SerializeToString(), isinstance(error, SystemExit)))

    def _give_up(self, error: BaseException) -> NoReturn:
        traceback.print_exception(error)
        failure = Failure(message=encodable(f"a collective failed: {error}"))
        self._say(Raised(failure.SerializeToString(), is_exit=False))
        os._exit(1)
