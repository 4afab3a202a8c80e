"""When a rank captures its folder, and the sending of those captures, in the background."""

import hashlib
import math
import os
import shutil
import threading
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from queue import SimpleQueue

from rainband.errors import RainbandError, StateError, UnreachableError
from rainband.job.captures import END, Captured, Provenance, StepRange
from rainband.node.run_files import RunFiles
from rainband.trainer.files import reading
from rainband.trainer.files.rank_folder import Capture, Copy, RankFolder
from rainband.trainer.files.reading import Stamp
from rainband.v1.node_pb2 import Rank

_HOLDING_SHARE, _SENDING_SHARE = 0.005, 0.1
"""Of the script's time, in the long run. A transfer counts for a second at most."""
_BURST_SECONDS = 30.0
_WAITING_BYTES = 64 << 20
"""With more than this yet to be sent, nothing more is copied."""
_MOST_RANGES = 256
_EMPTY_SHA256 = hashlib.sha256().hexdigest()


@dataclass(frozen=True)
class _Parcel:
    capture: Capture
    step: int
    """After which the folder was like this."""
    steps: dict[str, int]
    """The run's, at which each file was written."""
    size: int
    is_usable: bool = True


class Captures:
    """For one thread to call. A file that cannot travel gets a printed line."""

    def __init__(self, folder: RankFolder, remote: RunFiles, rank: Rank) -> None:
        self._folder, self._remote, self._rank = folder, remote, rank
        self.began_at = self.steps = 0
        self.next_step = 1
        """After which the script is to stand still, until `take` has returned."""
        self._times: list[int] = []
        """Of the steps since the last capture, by the clock of the files' times."""
        self._has_written = False
        """Since its first step."""
        self._held_at = self._rested_at = time.monotonic() - _BURST_SECONDS
        self._held_step, self._stride, self._sending_seconds = 0, 1, 0.0
        self._stored: deque[StepRange] = deque(maxlen=_MOST_RANGES)
        self._parcels: SimpleQueue[_Parcel] = SimpleQueue()
        self._waiting: deque[_Parcel] = deque()
        self._refused: dict[str, str] = {}
        """Why, by name. Until each has been sent or deleted, what is stored is no whole folder."""
        self.has_given_up = False
        """On the coordinator."""
        self._lock = threading.Lock()
        threading.Thread(target=self._send_all, daemon=True).start()

    def state(self) -> tuple[list[StepRange], bool]:
        """The steps as of which the coordinator has the folder, and whether more is on its way."""
        with self._lock:
            return list(self._stored), bool(self._waiting)

    @property
    def refusal(self) -> str:
        """Of a file that the coordinator still lacks."""
        with self._lock:
            return next((f"cannot store {name}: {why}" for name, why in self._refused.items()), "")

    def note_step(self, time_ns: int) -> None:
        self.steps += 1
        self._times.append(time_ns)

    def take(self, began: float, is_still: bool) -> None:
        """`began` is when the script came to stand. Unless it `is_still` in all of its processes,
        this only chooses the next step."""
        if self.steps == 1:
            self._folder.leave_out_downloads()
        with self._lock:
            is_behind = sum(parcel.size for parcel in self._waiting) > _WAITING_BYTES
        self._offer_again()
        if is_still and not is_behind and (capture := self._folder.capture()) is not None:
            self._has_written |= bool(capture) and self.steps > 1
            self._post(capture, self.steps)
        self._plan_next(began, is_behind)

    def take_last(self, is_orderly: bool, was_ended: bool) -> None:
        """Unless the script's end `is_orderly`, it may have been in the middle of a snapshot.

        One that we ended, and that never saves anything, holds up no other rank's last snapshot.
        """
        self._offer_again()
        capture = self._folder.capture_last()
        is_bystander = was_ended and not (capture or self._has_written)
        if (is_orderly and not (was_ended and capture.has_gaps)) or is_bystander:
            self._post(capture, END)
        else:
            self._post(capture, END if capture else self.steps, is_usable=not capture)

    def _offer_again(self) -> None:
        with self._lock:
            self._folder.forget(self._refused)

    def _plan_next(self, began: float, is_behind: bool) -> None:
        """At a multiple of a power of two, so that all ranks have some such steps in common."""
        now = time.monotonic()
        with self._lock:
            sending, self._sending_seconds = self._sending_seconds, 0.0
        cost = (now - began) / _HOLDING_SHARE + sending / _SENDING_SHARE
        self._rested_at = max(self._rested_at, now - _BURST_SECONDS) + cost
        step_seconds = (began - self._held_at) / (self.steps - self._held_step)
        steps = max((self._rested_at - now) / max(step_seconds, 1e-6), 1)
        # It grows gently, since the latest steps may have been unusually quick.
        wanted = 2 ** math.ceil(math.log2(steps))
        self._stride = 2 * self._stride if is_behind else min(wanted, 2 * self._stride)
        self.next_step = (self.steps // self._stride + 1) * self._stride
        self._held_at, self._held_step = now, self.steps

    def _post(self, capture: Capture, step: int, is_usable: bool = True) -> None:
        times, self._times = self._times if step == END else self._times[:-1], []
        before = self.began_at + self.steps - len(times) - (step != END)
        files = capture.files.items()
        steps = {name: before + bisect_right(times, copy.written_ns) for name, copy in files}
        size = sum(copy.path.stat().st_size for _, copy in files)
        with self._lock:
            self._waiting.append(parcel := _Parcel(capture, step, steps, size, is_usable))
        self._parcels.put(parcel)

    def _send_all(self) -> None:
        while True:
            parcel, began = self._parcels.get(), time.monotonic()
            try:
                if not self.has_given_up:
                    self._send(parcel)
            except UnreachableError:  # this trainer is leaving, and waits for it no longer
                self.has_given_up = True
            if spool := parcel.capture.spool:
                shutil.rmtree(spool, ignore_errors=True)
            with self._lock:
                self._sending_seconds += min(time.monotonic() - began, 1) if parcel.capture else 0
                if parcel.is_usable and not (self.has_given_up or self._refused):
                    self._note_stored(parcel)
                self._waiting.popleft()

    def _note_stored(self, parcel: _Parcel) -> None:
        if parcel.capture:
            self._stored.append((parcel.step, parcel.step))
        else:
            self._stored.append((self._stored.pop()[0] if self._stored else 0, parcel.step))

    def _send(self, parcel: _Parcel) -> None:
        start, rank = self._rank.start, self._rank.number
        for name in parcel.capture.deleted:
            hidden = Captured(start, parcel.step, rank, True, name).hidden
            nothing = partial(self._remote.put_returned, hidden, 0, {}, lambda: [_EMPTY_SHA256])
            self._reporting(name, nothing)
        for name, copy in parcel.capture.files.items():
            hidden = Captured(start, parcel.step, rank, False, name).hidden
            origin = Provenance(start, rank, parcel.steps[name], max(copy.written_ns, 0))
            self._reporting(name, partial(self._put, hidden, copy, origin))

    def _put(self, hidden: str, copy: Copy, origin: Provenance) -> None:
        with copy.path.open("rb") as file:
            stamp = Stamp.of(os.fstat(file.fileno()))

            def pieces() -> Iterable[bytes | str]:
                with suppress(OSError, ValueError):  # the latter once a refusal has closed the file
                    yield from reading.pieces(file, stamp, None)

            self._remote.put_returned(hidden, stamp.size, asdict(origin), pieces)

    def _reporting(self, name: str, send: Callable[[], object]) -> None:
        """`name` may be that of a deleted folder."""
        refused = {}
        try:
            send()
        except UnreachableError:
            raise
        except (OSError, RainbandError) as error:
            why = str(getattr(error, "strerror", None) or error)
            self._folder.say(name, f"is not sent back: {why}")
            # Those two are of a file that is in use by a process that has outlived the script.
            if not isinstance(error, StateError | FileNotFoundError):
                refused[name] = why
        with self._lock:
            others = (old for old in self._refused if not f"{old}/".startswith(f"{name}/"))
            self._refused = {old: self._refused[old] for old in others} | refused
