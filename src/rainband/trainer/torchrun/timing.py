"""Where a rank's time goes, as far as that shows from outside its script."""

import time

from rainband.trainer.link.window import Window
from rainband.v1.run_pb2 import WorkerStats


class Timing:
    """From its last call of a collective until all are done, a script is taken to be waiting.
    That is so of DDP, whose last call comes at the end of the backward pass."""

    def __init__(self) -> None:
        self.window = Window()
        """Of the latest session."""
        self._steps = 0
        self._began = self._called_at = time.perf_counter()
        self._on_network = self._for_others = 0.0

    def note_step(self) -> None:
        """The time until the first is not part of the training."""
        if not self._steps:
            self._began, self._on_network, self._for_others = time.perf_counter(), 0.0, 0.0
        self._steps += 1

    def note_call(self) -> None:
        self._called_at = time.perf_counter()

    def note_all_done(self, for_others: float) -> None:
        """The last of them lacked another rank for so many seconds."""
        idle = time.perf_counter() - max(self._called_at, self._began)
        self._for_others += min(for_others, idle)
        self._on_network += max(idle - for_others, 0)

    def read(self) -> WorkerStats:
        seconds = time.perf_counter() - self._began
        return WorkerStats(
            batches=self._steps,
            compute_seconds=seconds - self._on_network - self._for_others,
            network_seconds=self._on_network,
            waiting_seconds=self._for_others,
            sent_bytes=self.window.delivered,
            sending_seconds=self.window.busy_seconds,
        )
