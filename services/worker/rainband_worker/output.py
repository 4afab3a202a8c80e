"""What a trainer prints, as lines on their way to the coordinator."""

import threading

from rainband.v1.node_pb2 import Output

MAX_LINES = 500
"""Between two reports. Beyond that they are counted and dropped."""
MAX_LINE_BYTES = 4_000


class OutputBuffer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._run_id = ""
        self._lines: list[str] = []
        self._partial = b""
        self._dropped = 0

    def write(self, run_id: str, data: bytes) -> None:
        with self._lock:
            if run_id != self._run_id:
                self._run_id, self._lines, self._partial, self._dropped = run_id, [], b"", 0
            *lines, partial = (self._partial + data).split(b"\n")
            self._partial = _as_shown(partial)[:MAX_LINE_BYTES]
            kept = lines[: MAX_LINES - len(self._lines)]
            self._dropped += len(lines) - len(kept)
            for line in kept:
                shown = _as_shown(line).rstrip(b"\r")[:MAX_LINE_BYTES]
                self._lines.append(shown.decode(errors="replace"))

    def end_line(self) -> None:
        if self._partial:
            self.write(self._run_id, b"\n")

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
