"""What a trainer prints, as lines on their way to the coordinator."""

import threading
import time
from collections.abc import Callable

from rainband.job.secrets import Mask
from rainband.v1.node_pb2 import Output

MAX_LINES = 1_000
"""In one burst, and in one report. Beyond that they are counted and dropped."""
LINES_PER_SECOND = 100
"""In the long run, so that endless output costs the coordinator little."""
MAX_LINE_BYTES = 4_000


class OutputBuffer:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self.mask = Mask({})
        self._start("")

    def _start(self, run_id: str) -> None:
        self._run_id, self._partial, self._dropped = run_id, b"", 0
        self._lines: list[str] = []
        self._allowance, self._written_at = float(MAX_LINES), self._clock()

    def write(self, run_id: str, data: bytes, label: str = "") -> bool:
        """True if the lines deserve a report of their own, as those of a flood do not.

        Each line gets the `label` in front.
        """
        with self._lock:
            if run_id != self._run_id:
                self._start(run_id)
            *lines, partial = (self._partial + data).split(b"\n")
            self._partial = _as_shown(partial)[: 2 * MAX_LINE_BYTES]  # whole, for the mask
            now = self._clock()
            earned, self._written_at = (now - self._written_at) * LINES_PER_SECOND, now
            self._allowance = min(self._allowance + earned, MAX_LINES)
            kept = lines[: min(int(self._allowance), MAX_LINES - len(self._lines))]
            self._allowance -= len(kept)
            self._dropped += len(lines) - len(kept)
            for line in kept:
                shown = self.mask.over_bytes(_as_shown(line)).rstrip(b"\r")[:MAX_LINE_BYTES]
                self._lines.append(label + shown.decode(errors="replace"))
            return bool(kept) and self._allowance > MAX_LINES / 2

    def end_line(self, label: str = "") -> None:
        if self._partial:
            self.write(self._run_id, b"\n", label)

    def take(self) -> Output | None:
        with self._lock:
            lines, self._lines = self._lines, []
            if self._dropped:
                lines.append(f"[{self._dropped:,} lines left out]")
                self._dropped = 0
            return Output(run_id=self._run_id, lines=lines) if lines else None


def _as_shown(line: bytes) -> bytes:
    """Of a progress bar that redraws its line, only the last state."""
    return line[line.rfind(b"\r", 0, -1) + 1 :]
