"""The other processes of a group. Its head starts them, and is to them what an agent is."""

import os
import shutil
import signal
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn

import psutil

from rainband.trainer.link.crew import Crew
from rainband.v1.node_pb2 import AttachRequest, WorkerAssignment
from rainband.v1.run_pb2 import Failure
from rainband_worker.process.assignment import AssignmentFeed
from rainband_worker.process.ending import death_of, wind_down
from rainband_worker.process.nccl import set_up_nccl
from rainband_worker.process.settings import Settings

_POLL_SECONDS = 0.05
_ENDING_SECONDS = 3.0
_FROZEN_SECONDS = 5.0
_SAMPLE_SECONDS, _IDLE_SHARE = 1.0, 0.1
"""Followers that are overdue, and use less than this share of a CPU each, are taken to hang."""

Serve = Callable[[Settings, AssignmentFeed, Crew], None]


@dataclass
class _Follower:
    process: psutil.Process
    control: Connection
    running_at: float


class Followers:
    """To be made before this process has any thread, or has touched a GPU."""

    def __init__(self, settings: Settings, feed: AssignmentFeed, serve: Serve) -> None:
        self._feed, self._followers = feed, list[_Follower]()
        devices, meeting = list(feed.current.devices), settings.folder.parent / "group"
        pipes: list[Connection] = []
        for rank in range(1, len(devices)):
            # A folder each, as workers have, since their code may download or write the same names.
            folder = settings.folder.with_name(f"{settings.folder.name}-{rank}")
            shutil.copytree(settings.folder, folder, symlinks=True)
            (control, their_control), (pipe, their_pipe) = Pipe(), Pipe()
            if (pid := os.fork()) == 0:
                for connection in (control, pipe, *pipes, *(f.control for f in self._followers)):
                    connection.close()
                feed.close()
                _use_device(devices, rank)
                crew = Crew(rank, len(devices), [their_pipe], meeting)
                _follow(serve, replace(settings, folder=folder), their_control, crew)
            their_control.close()
            their_pipe.close()
            pipes.append(pipe)
            self._followers.append(_Follower(psutil.Process(pid), control, time.monotonic()))
        _use_device(devices, 0)
        self.crew = Crew(0, len(devices), pipes, meeting)
        self.failure: Failure | None = None
        """Of the first that ended by itself."""
        self.culprit = 0
        """Its rank, if that is known."""
        self._sample: tuple[float, float] | None = None
        self._is_ending = threading.Event()
        self._watch = threading.Thread(target=self._keep_watch, daemon=True)
        self._watch.start()

    def end(self) -> None:
        """Their `finally` blocks and `atexit` functions run, as a trainer's do."""
        self._is_ending.set()
        self._watch.join()
        self._signal(signal.SIGHUP)
        psutil.wait_procs([each.process for each in self._followers], _ENDING_SECONDS)

    def _keep_watch(self) -> None:
        told = None
        while True:
            if (assignment := self._feed.current) is not told:
                told = assignment
                self._pass_on(assignment)
            is_ending = self._is_ending.wait(_POLL_SECONDS)
            if self._has_lost_one():
                # The head goes on alone until it has handed in what it holds.
                self.crew.dissolution.set()
                self._feed.leave()
                self._signal(signal.SIGKILL)
                return
            if is_ending:
                return

    def _pass_on(self, assignment: WorkerAssignment) -> None:
        (theirs := WorkerAssignment()).CopyFrom(assignment)
        theirs.describes_run = theirs.leave = theirs.at_once = False
        for follower in self._followers:
            with suppress(ConnectionError):
                follower.control.send_bytes(theirs.SerializeToString())

    def _has_lost_one(self) -> bool:
        now = time.monotonic()
        for rank, follower in enumerate(self._followers, 1):
            name, status = f"process {rank} of the group", follower.process.status()
            if follower.control.poll() or status == psutil.STATUS_ZOMBIE:
                self.failure, self.culprit = _last_word(follower, name), rank
                return True
            if status != psutil.STATUS_STOPPED:
                follower.running_at = now
            elif now > follower.running_at + _FROZEN_SECONDS:
                self.culprit = rank
                self.failure = Failure(message=f"{name} was stopped for {_FROZEN_SECONDS:.0f} s")
                return True
        if self._do_they_hang(now):
            self.failure = Failure(message="a process of the group hangs")
        return self.failure is not None

    def _do_they_hang(self, now: float) -> bool:
        """The others then wait for it, and are idle too. One that compiles or loads is not."""
        if not self.crew.is_overdue:
            self._sample = None
            return False
        if self._sample and now < self._sample[0] + _SAMPLE_SECONDS:
            return False
        before, self._sample = self._sample, (now, self._cpu_seconds())
        most = _IDLE_SHARE * _SAMPLE_SECONDS * len(self._followers)
        return before is not None and 0 <= self._sample[1] - before[1] < most

    def _cpu_seconds(self) -> float:
        seconds = 0.0
        for follower in self._followers:
            with suppress(psutil.Error):
                for process in (follower.process, *follower.process.children(recursive=True)):
                    seconds += sum(process.cpu_times()[:4])
        return seconds

    def _signal(self, number: signal.Signals) -> None:
        for follower in self._followers:
            with suppress(psutil.NoSuchProcess):
                follower.process.send_signal(number)


def _last_word(follower: _Follower, name: str) -> Failure | None:
    with suppress(EOFError, ConnectionError):
        if follower.control.poll():
            ended = AttachRequest.FromString(follower.control.recv_bytes()).exit
            return ended.failure if ended.HasField("failure") else None
    return Failure(message=death_of(name, follower.process.wait() or 0))


def _use_device(devices: list[str], rank: int) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = devices[rank]
    set_up_nccl(devices, rank)
    # PyTorch would end the head over a peer's death, and with it the run's latest state.
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"


def _follow(serve: Serve, settings: Settings, control: Connection, crew: Crew) -> NoReturn:
    try:
        serve(settings, AssignmentFeed(control), crew)
        wind_down()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
