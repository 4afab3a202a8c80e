"""A run's curves, cut down to a few hundred points each without losing a spike.

The steps are divided into equal stretches, and each keeps a series' mean, least and greatest
value. Stretches are remembered, so a page that is open reads only the points that are new.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

from rainband_coordinator.decide.records import Progress
from rainband_coordinator.store.database.history import Columns, History

MOST_STRETCHES = 256
_REMEMBERED_RUNS = 32
_SPEED_WINDOWS = 60
_RECENT_SECONDS = 10.0
_PROBED_STEPS = 32
_SHORTEST_WINDOW = 0.25
"""In seconds. Replicas commit many steps in one instant, so speed needs a window of time."""


class Sample(NamedTuple):
    step: float
    mean: float
    low: float
    high: float


Key = tuple[str, str]
"""A point's kind, and the name of one of its values."""
Series = dict[Key, list[Sample]]


@dataclass
class _Digest:
    width: int
    stretches: list[dict[Key, Sample]] = field(default_factory=list)


class Curves:
    def __init__(self, history: History) -> None:
        self._history = history
        self._digests: dict[str, _Digest] = {}
        """The least recently used first."""
        self._turns = asyncio.Semaphore(_REMEMBERED_RUNS // 4)
        """Or readers could evict each other's digests for ever."""
        history.on_change = self._forget_from

    async def of(self, run: str) -> Series:
        async with self._turns:
            digest = await self._bring_up_to_date(run)
        series: Series = defaultdict(list)
        for stretch in digest.stretches:
            for key, sample in stretch.items():
                series[key].append(sample)
        samples, seconds = (series.pop(("train", name), []) for name in ("samples", "seconds"))
        if speeds := _throughput(samples, seconds):
            series["train", "throughput"] = speeds
        return dict(series)

    def recent_speed(self, run: str, now: Progress) -> float:
        """Samples per second over the last ten seconds of training, or somewhat more."""
        for power in range(now.steps.bit_length()):
            first = now.steps - 2**power
            probed = self._history.columns(run, range(first, first + min(2**power, _PROBED_STEPS)))
            for then in (point for own in probed if own.kind == "train" for point in own.values):
                if (seconds := now.seconds - then.get("seconds", math.inf)) >= _RECENT_SECONDS:
                    return (now.samples - then.get("samples", 0)) / seconds
        return now.samples / now.seconds if now.seconds else 0.0

    async def _bring_up_to_date(self, run: str) -> _Digest:
        while True:  # the run may change at each pause, so each round looks afresh
            last = self._history.last_step(run)
            digest = self._digest(run, width=1 << (last // MOST_STRETCHES).bit_length())
            first = len(digest.stretches) * digest.width
            if first <= last:
                columns = self._history.columns(run, range(first, first + digest.width))
                digest.stretches.append(dict(_summarise(columns)))
            if first + digest.width > last:
                return digest
            await asyncio.sleep(0)

    def _digest(self, run: str, width: int) -> _Digest:
        digest = self._digests.pop(run, None)
        self._digests[run] = digest if digest and digest.width == width else _Digest(width)
        if len(self._digests) > _REMEMBERED_RUNS:
            del self._digests[next(iter(self._digests))]
        return self._digests[run]

    def _forget_from(self, run: str, step: int) -> None:
        if digest := self._digests.get(run):
            del digest.stretches[step // digest.width :]


def _summarise(columns: Iterable[Columns]) -> Iterator[tuple[Key, Sample]]:
    for kind, steps, points in columns:
        for name in set().union(*points):
            column = [point.get(name, math.nan) for point in points]
            finite = list(map(math.isfinite, column))
            if values := list(compress(column, finite)):
                low, high, count = min(values), max(values), len(values)
                mean = min(max(sum(values) / count, low), high)  # the sum may round, or overflow
                yield (kind, name), Sample(sum(compress(steps, finite)) / count, mean, low, high)


def _throughput(samples: Sequence[Sample], seconds: Sequence[Sample]) -> list[Sample]:
    """Both count up, so a stretch's greatest value is the one at its end."""
    window = max(seconds[-1].high / _SPEED_WINDOWS, _SHORTEST_WINDOW) if seconds else 0
    speeds, done, since = [], 0.0, 0.0
    for count, clock in zip(samples, seconds, strict=False):
        if clock.high - since >= window:
            speed = (count.high - done) / (clock.high - since)
            speeds.append(Sample(count.step, speed, speed, speed))
            done, since = count.high, clock.high
    return speeds
