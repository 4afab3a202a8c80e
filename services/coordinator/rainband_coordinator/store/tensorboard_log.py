"""Writes each run's curves as TensorBoard event files, in a folder of its own."""

import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import structlog
from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from rainband.records import Point
from rainband_coordinator.decide.records import Run

log = structlog.get_logger()

_CLOCK_VALUES = ("samples", "seconds")


class TensorBoardLog:
    """It holds no file open, and a failure costs only these curves."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._name = f"events.out.tfevents.{time.time():.0f}.rainband"
        self._generations: dict[str, int] = {}
        self._fault = ""

    def add(self, run: Run, points: Iterable[Point]) -> None:
        if not (events := [_event(point) for point in points]):
            return
        if self._generations.get(run.id) != run.generation and run.restore:
            # At each of these marks but the first, TensorBoard drops what a rollback has undone.
            first = run.restore.progress.steps + 1
            events.insert(0, event_pb2.Event(step=first, session_log={"status": "START"}))
        self._generations[run.id] = run.generation
        path = self._folder / re.sub(r"[^\w-]+", "-", f"{run.name[:60]}-{run.id[:6]}") / self._name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                if not file.tell():
                    events.insert(0, event_pb2.Event(file_version="brain.Event:2"))
                for event in events:
                    event.wall_time = time.time()
                    RecordWriter(file).write(event.SerializeToString())
        except OSError as error:
            if str(error) != self._fault:
                self._fault = str(error)
                log.error("cannot write for TensorBoard", why=self._fault)


def _event(point: Point) -> Any:
    values = [
        summary_pb2.Summary.Value(tag=f"{point.kind}/{name}", simple_value=value)
        for name, value in point.values.items()
        if point.kind != "train" or name not in _CLOCK_VALUES
    ]
    return event_pb2.Event(step=point.step, summary=summary_pb2.Summary(value=values))
