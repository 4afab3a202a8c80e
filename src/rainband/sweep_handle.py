"""A handle on one sweep: follow it, steer its trials, and fetch the best."""

import math
import os
import time
from collections.abc import Iterator
from pathlib import Path

from rainband import stores
from rainband.calls.connection import Connection
from rainband.calls.out_folder import OutFolder
from rainband.disk.writing import write_atomically
from rainband.errors import NotFoundError, SpecError, StateError, UnreachableError, WaitTimeoutError
from rainband.handle import Run
from rainband.records import SweepInfo
from rainband.reports.sweep_report import BEST, TRIALS, holds_sweep, trials_csv
from rainband.rpc import decode
from rainband.spec import RunSpec
from rainband.v1 import control_pb2
from rainband.v1 import sweep_pb2 as pb

_POLL_SECONDS = 0.2


def read_sweep(connection: Connection, reference: str, within: float = math.inf) -> SweepInfo:
    replies = connection.read(
        connection.sweep_stub.ReadSweep, pb.ReadSweepRequest(sweep=reference), within
    )
    return decode.sweep_info(replies[0].sweep, (t for reply in replies for t in reply.trials))


class Sweep:
    """Made by `Client.sweep` and `Client.find_sweep`, and usable until that client is closed."""

    def __init__(self, connection: Connection, info: SweepInfo) -> None:
        self._connection = connection
        self.id = info.id
        self.name = info.name

    def __repr__(self) -> str:
        return f"Sweep(id={self.id!r}, name={self.name!r})"

    def info(self) -> SweepInfo:
        """The sweep as it is now, with its trials ranked."""
        return read_sweep(self._connection, self.id)

    def watch(self, timeout: float | None = None) -> Iterator[SweepInfo]:
        """Yields the sweep whenever it has changed, until no trial is queued or running."""
        deadline, last = time.monotonic() + (math.inf if timeout is None else timeout), None
        while True:
            asked = time.monotonic()
            try:
                info = read_sweep(self._connection, self.id, deadline - asked)
            except UnreachableError:
                if time.monotonic() < deadline:
                    raise
                break
            pause = min(max(_POLL_SECONDS, 10 * (time.monotonic() - asked)), 5)  # if it is large
            if info != last:
                yield (last := info)
            if not info.is_active:
                return
            if asked >= deadline:
                break
            time.sleep(pause)
        raise WaitTimeoutError(f"sweep {self.name} is still running after {timeout:g} s")

    def wait(self, timeout: float | None = None) -> SweepInfo:
        """Waits until no trial is queued or running."""
        for info in self.watch(timeout):
            last = info
        return last

    def stop(self, trial: int | None = None) -> None:
        """Stops one trial, or all, and returns at once. Each evaluates and keeps its weights."""
        request = pb.StopSweepRequest(sweep=self.id, trial=trial and _checked(trial))
        self._connection.call(self._connection.sweep_stub.StopSweep, request, done_if=StateError)

    def restart(self, trial: int) -> None:
        """Queues a trial again, to start from the beginning. `Run.resume` would continue it.

        Its result leaves the ranking. Its old run stays, with the weights.
        """
        request = pb.RestartTrialRequest(sweep=self.id, trial=_checked(trial))
        self._connection.call(self._connection.sweep_stub.RestartTrial, request, done_if=StateError)

    def delete(self) -> None:
        """Removes a sweep that is not running, with all its runs."""
        method, request = (
            self._connection.sweep_stub.DeleteSweep,
            pb.DeleteSweepRequest(sweep=self.id),
        )
        self._connection.call(method, request, done_if=NotFoundError)

    def export(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> SweepInfo:
        """Writes `trials.csv`, and under `best/` the best trial's model, files and spec, if any."""
        if holds_sweep(folder) and not overwrite:
            raise StateError(f"{folder} already holds a sweep; pass overwrite=True to replace it")
        with stores.as_folder(folder) as out:
            return self._export(out)

    def _export(self, out: Path) -> SweepInfo:
        info = self.info()
        write_atomically(out / TRIALS, [trials_csv(info)])
        best = OutFolder(out / BEST)
        if info.best is None:  # and an earlier sweep's must not pass for this one's
            best.clear_results()
            (best.path / "spec.yaml").unlink(missing_ok=True)
            return info
        request = control_pb2.GetRunRequest(run=info.best.run_id or "")
        run = decode.run_info(self._connection.call(self._connection.stub.GetRun, request).run)
        Run(self._connection, run).export(best.path, overwrite=True)
        spec = RunSpec.from_dict(run.spec).replace({"name": None})
        write_atomically(best.path / "spec.yaml", [spec.to_yaml().encode()])
        return info


def _checked(trial: int) -> int:
    if not 0 < trial < 2**32:
        raise SpecError(f"{trial} is not a trial's number; they count from 1")
    return trial
