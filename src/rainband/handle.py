"""A handle on one run: follow it, steer it, and fetch what it made."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import grpc

from rainband import decode
from rainband.connection import CALL_SECONDS, RETRY_SECONDS, Connection, unless_stalled
from rainband.errors import RainbandError, StateError, UnreachableError
from rainband.model_state import read_state_dict
from rainband.out_folder import MODEL, OutFolder, write_atomically
from rainband.records import Event, Point, RunInfo, RunResult, RunState
from rainband.v1 import control_pb2

if TYPE_CHECKING:
    import torch

_STALL_SECONDS = 4 * CALL_SECONDS


class WaitTimeoutError(RainbandError, TimeoutError):
    """The time given to `wait` or `watch` ran out. The run itself goes on."""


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
        request = control_pb2.GetRunRequest(run=self.id)
        reply = self._connection.call(self._connection.stub.GetRun, request)
        self.last_seen = decode.run_info(reply.run)
        return self.last_seen

    def watch(self, after: int = 0, timeout: float | None = None) -> Generator[Event, None, None]:
        """Yields the events since sequence number `after`, until the run is paused or over.

        The last is a `progress` event with the final state. A lost connection loses no event: it
        yields one `reconnecting` event, then waits for as long as the client's `patience`.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        patience = self._connection.patience
        lost_at = None
        while True:
            try:
                with contextlib.closing(self._stream(after, deadline)) as events:
                    for event in events:
                        after, lost_at = event.sequence, None
                        yield event
                return
            except UnreachableError as error:
                fault = error
            now = time.monotonic()
            if deadline is not None and now + RETRY_SECONDS >= deadline:
                time.sleep(max(deadline - now, 0))
                raise WaitTimeoutError(
                    f"run {self.name} is still {self.last_seen.state} after {timeout:g} s"
                )
            if lost_at is None:
                lost_at = now
                text = f"lost the coordinator; waiting up to {patience:g} s for it to come back"
                yield Event("reconnecting", text, sequence=after, time=time.time())
            elif now - lost_at >= patience:
                raise UnreachableError(f"{fault} (gave up after {patience:g} s)")
            self._connection.await_reconnection()

    def wait(self, timeout: float | None = None) -> RunResult:
        """Waits until the run is paused or over. A failure is returned, and not raised."""
        for _ in self.watch(timeout=timeout):
            pass
        return RunResult(**vars(self.last_seen), _load=self.state_dict)

    def pause(self) -> RunInfo:
        """Asks the run to save and let go of its nodes. Returns at once: `wait` for it."""
        request = control_pb2.PauseRunRequest(run=self.id)
        return self._ask(self._connection.stub.PauseRun, request, "paused")

    def resume(self) -> RunInfo:
        """Continues a paused or failed run from its last checkpoint."""
        request = control_pb2.ResumeRunRequest(run=self.id)
        return self._ask(self._connection.stub.ResumeRun, request, "queued", "running", "completed")

    def stop(self) -> RunInfo:
        """Asks the run to end with the weights it has reached. Returns at once: `wait` for it."""
        request = control_pb2.StopRunRequest(run=self.id)
        return self._ask(self._connection.stub.StopRun, request, "stopped")

    def metrics(self) -> list[Point]:
        """The run's measurements so far, by step."""

        def read() -> list[Point]:
            stream = self._connection.stub.ReadMetrics(control_pb2.ReadMetricsRequest(run=self.id))
            replies = unless_stalled(stream, _STALL_SECONDS)
            return [decode.point(point) for reply in replies for point in reply.points]

        return self._connection.retry(read, self._connection.patience)

    def export(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Writes the newest saved model, the metrics and a summary, and returns the model's path.

        A run that has no weights yet raises before anything is written.
        """
        out = OutFolder(Path(folder))
        if out.holds_run() and not overwrite:
            raise StateError(f"{out.path} already holds a run; pass overwrite=True to replace it")
        info = self.info()
        self.save_model(out.path / MODEL)
        out.write_metrics(self.metrics())
        out.write_summary(info)
        return out.path / MODEL

    def save_model(self, path: str | os.PathLike[str]) -> None:
        """Writes the newest saved weights as one safetensors file, whole or not at all."""

        def download() -> None:
            stream = self._connection.stub.ExportModel(control_pb2.ExportModelRequest(run=self.id))
            with contextlib.closing(unless_stalled(stream, _STALL_SECONDS)) as replies:
                write_atomically(Path(path), (reply.data for reply in replies))

        self._connection.retry(download, self._connection.patience)

    def state_dict(self) -> "dict[str, torch.Tensor]":
        """The newest saved weights, ready for `model.load_state_dict`."""
        with tempfile.TemporaryDirectory(prefix="rainband-") as folder:
            self.save_model(Path(folder, MODEL))
            return read_state_dict(Path(folder, MODEL))

    def _stream(self, after: int, deadline: float | None) -> Generator[Event, None, None]:
        # Even with no time left, a run that is already over gets the chance to say so.
        timeout = None if deadline is None else max(deadline - time.monotonic(), RETRY_SECONDS)
        request = control_pb2.WatchRunRequest(run=self.id, after=after)
        stream = self._connection.stub.WatchRun(request, timeout=timeout)
        at_rest = False
        try:
            for reply in stream:
                if reply.HasField("event"):
                    after = reply.event.sequence
                    yield decode.event(reply.event)
                elif reply.HasField("run"):
                    self.last_seen = run = decode.run_info(reply.run)
                    at_rest = not run.is_active
                    yield Event(
                        "progress", step=run.steps, sequence=after, time=time.time(), run=run
                    )
        except grpc.RpcError as error:
            raise self._connection.error_of(error) from None
        finally:
            stream.cancel()
        if not at_rest:
            raise UnreachableError("the coordinator ended the watch before the run was over")

    def _ask(self, method: Callable[..., Any], request: object, *goals: RunState) -> RunInfo:
        attempts = 0

        def counted(request: object, timeout: float) -> Any:
            nonlocal attempts
            attempts += 1
            return method(request, timeout=timeout)

        try:
            self.last_seen = decode.run_info(self._connection.call(counted, request).run)
        except StateError:
            # An earlier attempt may have done the job and only lost its reply.
            if attempts < 2 or self.info().state not in goals:
                raise
        return self.last_seen
