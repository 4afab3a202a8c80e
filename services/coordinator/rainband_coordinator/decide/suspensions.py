"""The workers that keep failing in one run, and whether the fault is theirs or the run's."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from rainband_coordinator.decide.grouping import usable
from rainband_coordinator.decide.records import Failure, Node, Progress, Run
from rainband_coordinator.decide.strikes import Strikes

MAX_IN_A_ROW = 3
"""Failures on one worker, with no progress in between."""
MAX_REPEATS = 5
"""Of one fault on one worker, whatever the progress."""
WITNESSES = 3
"""A fault that has suspended so many workers is the run's own."""
FIRST_REST_SECONDS, LONGEST_REST_SECONDS = 5.0, 300.0
_FORGIVEN_SECONDS, _FORGIVEN_STEPS = 600.0, 50


@dataclass
class _Record:
    failure: Failure
    """The latest."""
    step: int = 0
    """The furthest that the run had come by then."""
    strikes: Strikes = field(default_factory=Strikes)
    repeats: int = 0
    rest: float = 0.0
    """Nothing, until it is suspended."""
    not_before: float = 0.0
    is_own_fault: bool = False
    """The run has got on without this worker, so its fault says nothing about the run."""

    def is_outlived(self, progress: Progress) -> bool:
        """A fault that lets a few steps through may still be waiting for the next worker."""
        return progress.steps > self.step + (0 if self.failure.before_training else _FORGIVEN_STEPS)


class Suspensions:
    """Workers are known by their ids, so one that is started again has a clean record."""

    def __init__(self) -> None:
        self._records: dict[str, _Record] = {}
        self._unjudged: _Record | None = None
        self._last_awaited: int | None = None
        """The newest seat at the time when a fault began to look like the run's own."""

    def strike(
        self, worker: str, failure: Failure, progress: Progress, now: float, at_once: bool
    ) -> None:
        """`at_once` suspends it whatever its record."""
        record = self._records.get(worker)
        if record is None or (
            now > record.not_before + _FORGIVEN_SECONDS
            and progress.steps > record.step + _FORGIVEN_STEPS
        ):
            record = self._records[worker] = _Record(failure)
        record.is_own_fault |= bool(record.rest) and record.is_outlived(progress)
        record.repeats = record.repeats + 1 if sign(failure) == sign(record.failure) else 1
        record.failure, record.step = failure, max(record.step, progress.steps)
        record.strikes.add(progress.frontier, now)
        record.not_before = record.strikes.not_before
        is_stubborn = record.strikes.in_a_row >= MAX_IN_A_ROW or record.repeats >= MAX_REPEATS
        if at_once or is_stubborn or record.rest:
            record.rest = min(2 * record.rest or FIRST_REST_SECONDS, LONGEST_REST_SECONDS)
            record.not_before, self._unjudged = now + record.rest, record

    def forget(self, worker: str) -> None:
        self._records.pop(worker, None)

    def has_record(self, worker: str) -> bool:
        return worker in self._records

    def is_suspended(self, worker: str) -> bool:
        return worker in self._records and bool(self._records[worker].rest)

    def is_rested(self, worker: str, now: float) -> bool:
        return worker not in self._records or self._records[worker].not_before <= now

    def latest_failure(self, worker: str) -> Failure | None:
        return self._records[worker].failure if worker in self._records else None

    @property
    def suspended(self) -> dict[str, Failure]:
        """By worker. One that is being tried again is among them."""
        return {worker: record.failure for worker, record in self._records.items() if record.rest}

    @property
    def awaits_verdict(self) -> bool:
        return self._unjudged is not None

    def verdict(self, run: Run, suited: Mapping[str, Node]) -> Failure | None:
        """What the run must fail with, if the latest worker to be suspended shows that it must."""
        record, self._unjudged = self._unjudged, None
        if record is None or record.is_own_fault:
            return None
        seated = {place.node for seat in run.seats.values() for place in seat.places}
        others = (suited[worker] for worker in suited.keys() - self.suspended.keys() - seated)
        if len(seated) + usable(run, others) < run.min_processes:
            return record.failure
        victims = [suited[worker] for worker in self._victims(record, run) if worker in suited]
        hosts = min(WITNESSES, _hosts(suited.values()))
        if len(victims) < WITNESSES or _hosts(victims) < hosts:
            self._last_awaited = None
            return None
        # Those that are at work now may yet show that the run is sound.
        last = self._last_awaited = self._last_awaited or run.last_seat
        return None if any(seat <= last for seat in run.seats) else record.failure

    def _victims(self, like: _Record, run: Run) -> list[str]:
        return [
            worker
            for worker, record in self._records.items()
            if record.rest
            and sign(record.failure) == sign(like.failure)
            and not (record.is_own_fault or record.is_outlived(run.progress))
        ]


def sign(failure: Failure) -> str:
    """The same for two failures that differ in nothing but sizes, steps or addresses."""
    frames = re.findall(r'File ".*", line \d+', failure.traceback)
    if frames:
        return f"{failure.message.partition(':')[0]} in {frames[-1]}"
    return re.sub(r"\w*\d\w*", "", failure.message)


def _hosts(workers: Collection[Node]) -> int:
    return len({worker.host for worker in workers})
