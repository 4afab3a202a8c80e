"""Where a trainer's time goes."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from rainband.v1.run_pb2 import WorkerStats

Activity = Literal["data", "compute", "encoding", "network", "waiting"]


class Stopwatch:
    """Every moment counts towards one activity. Work in the background counts towards none."""

    def __init__(self) -> None:
        self._seconds: dict[Activity, float] = {}
        self._activity: Activity = "compute"
        self._since = time.perf_counter()
        self._thread = threading.get_ident()
        self.batches = 0

    @property
    def is_on_network(self) -> bool:
        return self._activity == "network"

    @contextmanager
    def timing(self, activity: Activity) -> Iterator[None]:
        outer = self._switch(activity)
        try:
            yield
        finally:
            self._switch(outer)

    def waited(self, seconds: float) -> None:
        """That much of what looked like the network was spent inside a server."""
        if threading.get_ident() == self._thread:
            self._switch(self._activity)
            seconds = min(seconds, self._seconds.get("network", 0.0))
            self._seconds["network"] = self._seconds.get("network", 0.0) - seconds
            self._seconds["waiting"] = self._seconds.get("waiting", 0.0) + seconds

    def count_batch(self) -> None:
        """The time until the first is not part of the training."""
        if not self.batches:
            self._seconds, self._since = {}, time.perf_counter()
        self.batches += 1

    def read(self) -> WorkerStats:
        seconds = {f"{activity}_seconds": value for activity, value in self._seconds.copy().items()}
        return WorkerStats(batches=self.batches, **seconds)  # type: ignore[arg-type]

    def _switch(self, activity: Activity) -> Activity:
        previous = self._activity
        if threading.get_ident() == self._thread:
            now = time.perf_counter()
            self._seconds[previous] = self._seconds.get(previous, 0.0) + now - self._since
            self._activity, self._since = activity, now
        return previous
