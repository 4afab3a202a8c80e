"""A handle on one run: follow it, steer it, and fetch what it made."""

import contextlib
import os
import tempfile
import threading
import warnings
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rainband import stores
from rainband.calls.connection import Connection, follow, unless_stalled
from rainband.calls.file_download import download_files
from rainband.calls.out_folder import MODEL, OutFolder, holds_run, read_state_dict
from rainband.disk.writing import write_atomically
from rainband.errors import NotFoundError, SpecError, StateError, WaitTimeoutError
from rainband.job.secrets import from_environment
from rainband.records import (
    LOG_KINDS,
    Checkpoint,
    Event,
    Listener,
    Point,
    RunInfo,
    RunResult,
    RunState,
)
from rainband.reports.run_report import check_has_rank, is_for_rank
from rainband.rpc import decode
from rainband.spec.scalars import LARGEST_INTEGER
from rainband.v1 import control_pb2 as pb

if TYPE_CHECKING:
    import torch


class Run:
    """Made by `Client.submit` and `Client.run`, and usable until that client is closed."""

    def __init__(self, connection: Connection, info: RunInfo) -> None:
        self._connection = connection
        self.id = info.id
        self.name = info.name
        self.last_seen = info
        """The run as the coordinator last described it. Reading it makes no call."""

    def __repr__(self) -> str:
        return f"Run(id={self.id!r}, name={self.name!r})"

    def info(self) -> RunInfo:
        """The run as it is now."""
        reply = self._connection.call(self._connection.stub.GetRun, pb.GetRunRequest(run=self.id))
        self.last_seen = decode.run_info(reply.run)
        return self.last_seen

    # Following it.

    def watch(self, after: int = 0, timeout: float | None = None) -> Generator[Event, None, None]:
        """Yields the events since sequence number `after`, until the run is paused or over.

        The last is a `progress` event with the final state. A lost connection loses no event: it
        yields one `reconnecting` event, then waits for as long as the client's `patience`.
        """
        try:
            for event in follow(self._connection, self.id, after, timeout):
                self.last_seen = event.run or self.last_seen
                yield event
        except TimeoutError:
            raise WaitTimeoutError(
                f"run {self.name} is still {self.last_seen.state} after {timeout:g} s"
            ) from None

    def wait(self, timeout: float | None = None) -> RunResult:
        """Waits until the run is paused or over. A failure is returned, and not raised."""
        return self._tell(lambda _: None, 2**62, timeout)

    def listen(self, listener: Listener, after: int = 0) -> Future[RunResult]:
        """Calls `listener` with each event of `watch`, in order, from a thread of its own.

        The future gets the result after the last call, or whatever the listener raised.
        """
        future: Future[RunResult] = Future()
        future.set_running_or_notify_cancel()

        def tell() -> None:
            try:
                future.set_result(self._tell(listener, after, None))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=tell, name=f"listener of {self.id}", daemon=True).start()
        return future

    def logs(
        self, *, tail: int | None = None, follow: bool = False, rank: int | None = None
    ) -> Iterator[Event]:
        """What the run printed, with its notices, evaluations and changes of state.

        `tail` keeps only so many of the newest. `follow` goes on until the run is paused or over.
        `rank` leaves out what a torchrun script's other ranks printed.
        """
        if rank is not None:
            check_has_rank(self.last_seen, rank)
        if tail is not None and not 0 <= tail < 2**32:
            raise SpecError(f"tail is {tail}; it must be 0 or more")
        kinds = [decode.enum_number(pb.EventKind, kind) for kind in LOG_KINDS]
        request = pb.ReadEventsRequest(
            run=self.id, kinds=kinds, tail=tail if rank is None else None
        )
        replies = self._connection.read(self._connection.stub.ReadEvents, request)
        stored = (e for reply in replies for e in reply.events if is_for_rank(e.text, rank))
        yield from map(decode.event, deque(stored, tail))
        for event in self.watch(replies[-1].sequence) if follow else ():
            if event.kind in LOG_KINDS and is_for_rank(event.text, rank):
                yield event

    def metrics(self) -> list[Point]:
        """The run's measurements so far, by step."""
        request = pb.ReadMetricsRequest(run=self.id)
        replies = self._connection.read(self._connection.stub.ReadMetrics, request)
        return [decode.point(point) for reply in replies for point in reply.points]

    # Steering it.

    def pause(self) -> RunInfo:
        """Asks the run to save and let go of its nodes. Returns at once: `wait` for it."""
        return self._ask(self._connection.stub.PauseRun, pb.PauseRunRequest(run=self.id), "paused")

    def resume(
        self,
        *,
        epochs: int | None = None,
        max_steps: int | None = None,
        secrets: Collection[str] = (),
    ) -> RunInfo:
        """Continues a paused or failed run from its last checkpoint.

        A greater `epochs` or `max_steps` extends the run, even a completed one. Its other limit
        stays, unless that is what ends it now. Its log says what becomes of the schedule.

        `secrets` names those that are to get their values anew, from this process's environment.
        A run that is active takes them too, for the workers that start from then on.
        """
        length = {"epochs": epochs, "max_steps": max_steps}
        for key, value in length.items():
            if not (value is None or (type(value) is int and 0 < value <= LARGEST_INTEGER)):
                raise SpecError(f"{key} is {value!r}; it must be a whole number, 1 or more")
        request = pb.ResumeRunRequest(run=self.id, epochs=epochs or 0, max_steps=max_steps or 0)
        request.secrets.update(from_environment([secrets] if isinstance(secrets, str) else secrets))
        return self._ask(self._connection.stub.ResumeRun, request, "queued", "running", "completed")

    def stop(self) -> RunInfo:
        """Asks the run to end with the weights it has reached. Returns at once: `wait` for it."""
        return self._ask(self._connection.stub.StopRun, pb.StopRunRequest(run=self.id), "stopped")

    def scale(self, workers: int) -> RunInfo:
        """Lets the run hold at most this many workers, which is no less than its `min_workers`.

        Its steps stay as they are, so only its speed changes. Pause it to go above its `workers`.
        """
        if not 0 <= workers < 2**32:
            raise SpecError(f"cannot scale {self.name} to {workers} workers")
        request = pb.ScaleRunRequest(run=self.id, workers=workers)
        return self._ask(self._connection.stub.ScaleRun, request)

    def delete(self) -> None:
        """Removes a run that is paused or over, with its checkpoints, files, logs and metrics."""
        request = pb.DeleteRunRequest(run=self.id)
        self._connection.call(self._connection.stub.DeleteRun, request, done_if=NotFoundError)

    # What it made.

    def checkpoints(self) -> list[Checkpoint]:
        """Those that `checkpoint.keep` has left, oldest first."""
        request = pb.ListCheckpointsRequest(run=self.id)
        reply = self._connection.call(self._connection.stub.ListCheckpoints, request)
        return list(map(decode.checkpoint, reply.checkpoints))

    def export(
        self, folder: str | os.PathLike[str], *, overwrite: bool = False, step: int | None = None
    ) -> Path:
        """Writes the model, the metrics up to it, `files/` and a summary. Gives the model's path.

        With a `step`, the model is that of one of its `checkpoints`. `folder` may be a URL.

        A run that has no weights yet raises before anything is written. A torchrun script has no
        model besides its files, so for that this gives the path of `files/`.
        """
        if holds_run(folder) and not overwrite:
            raise StateError(f"{folder} already holds a run; pass overwrite=True to replace it")
        with stores.as_folder(folder) as here:
            out = OutFolder(here)
            if self.last_seen.is_torchrun and step is None:
                info = self.info()
                out.clear_results()  # or an earlier run's model would pass for this one's
            else:
                info = self.save_model(here / MODEL, step=step)
            self.save_files(here)
            out.write_metrics(point for point in self.metrics() if point.step <= info.steps)
            out.write_summary(info)
        return Path(folder) / (out.files.path.name if info.is_torchrun else MODEL)

    def save_model(self, path: str | os.PathLike[str], *, step: int | None = None) -> RunInfo:
        """Writes the weights as one safetensors file, and gives the run as of those weights.

        A run that is training is checkpointed for this, and goes on. If the newest checkpoint is
        damaged, an older one is written: a warning says of which step, and so does `reason`.
        """
        if not (step is None or (type(step) is int and 0 <= step <= LARGEST_INTEGER)):
            raise SpecError(f"step is {step!r}; it must be that of one of the run's checkpoints")
        if url := stores.url_in(path):
            folder, _, name = url.rpartition("/")
            with stores.as_folder(folder) as here:
                return self.save_model(here / name, step=step)

        def download() -> RunInfo:
            stream = self._connection.stub.ExportModel(
                pb.ExportModelRequest(run=self.id, step=step)
            )
            with contextlib.closing(unless_stalled(stream)) as replies:
                info = decode.run_info(next(replies).run)
                write_atomically(Path(path), (reply.data for reply in replies))
            return info

        info = self._connection.retry(download, self._connection.patience)
        if info.reason:
            warnings.warn(info.reason, RuntimeWarning, stacklevel=2)
        return info

    def save_files(self, folder: str | os.PathLike[str]) -> None:
        """Writes the run's files to `files/` in the folder: `run.files`, or a torchrun script's.

        Files that Rainband wrote there before are replaced or removed, and all others are kept.
        One that is damaged is left out, with a warning.
        """
        with stores.as_folder(folder) as here:
            download_files(self._connection, self.id, OutFolder(here).files)

    def state_dict(self, *, step: int | None = None) -> "dict[str, torch.Tensor]":
        """The weights as `save_model` would write them, ready for `model.load_state_dict`."""
        with tempfile.TemporaryDirectory(prefix="rainband-") as folder:
            self.save_model(Path(folder, MODEL), step=step)
            return read_state_dict(Path(folder, MODEL))

    def _tell(self, listener: Listener, after: int, timeout: float | None) -> RunResult:
        info = self.last_seen
        with contextlib.closing(self.watch(after, timeout)) as events:
            for event in events:
                info = event.run or info
                listener(event)
        return RunResult(**vars(info), _load=self.state_dict)

    def _ask(self, method: Callable[..., Any], request: object, *goals: RunState) -> RunInfo:
        if reply := self._connection.call(method, request, done_if=StateError):
            self.last_seen = decode.run_info(reply.run)
        elif self.info().state not in goals:
            raise StateError(f"{self.name} is {self.last_seen.state}")
        return self.last_seen
