"""One service, as a child process."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

_LOG_TAIL_BYTES = 16_000
_DYING_SECONDS = 5.0


class Child:
    """Starts at once. Its standard input is the tether: a pipe that closes when we die."""

    def __init__(
        self, module: str, flags: Sequence[str], env: Mapping[str, str], cwd: Path, log: Path
    ) -> None:
        self.log = log
        self.started_at = time.monotonic()
        self._killed = False
        with log.open("ab") as file:
            self._log_start = file.tell()
            self._process = subprocess.Popen(
                # -P: a file of the user's called `random.py` must not replace the real one.
                [sys.executable, "-P", "-m", module, *flags, "--tethered"],
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                env=env,
                cwd=cwd,
                start_new_session=True,  # Ctrl-C must reach only the launcher, which saves first
            )
        self.pid = self._process.pid

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> list[psutil.Process]:
        """Kills the process and all that it started, and returns the latter for `reap`."""
        if self._killed:
            return []  # by now the pid may be someone else's
        descendants = []
        if not self.has_exited():
            with contextlib.suppress(psutil.Error):
                descendants = psutil.Process(self.pid).children(recursive=True)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._killed = True
        for process in descendants:  # some may have left the group
            with contextlib.suppress(psutil.Error):
                process.kill()
        if self._process.stdin:
            self._process.stdin.close()
        return descendants

    def reap(self, descendants: Sequence[psutil.Process]) -> None:
        self._process.wait()
        deadline = time.monotonic() + _DYING_SECONDS
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.005)

    def cause_of_death(self) -> str:
        status = self._process.returncode
        if status < 0:
            return f"killed by signal {-status} ({signal.strsignal(-status)})"
        return (status and self._last_log_line()) or f"exit status {status}"

    def _last_log_line(self) -> str:
        try:
            with self.log.open("rb") as file:
                file.seek(max(self._log_start, file.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
                line = _last_line(file.read().decode(errors="replace"))
        except OSError:
            return ""
        try:
            record = json.loads(line)
            detail = _last_line(str(record.get("exception") or record.get("error") or ""))
            return f"{record['event']}: {detail}" if detail else str(record["event"])
        except (ValueError, KeyError, AttributeError):
            return line


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
