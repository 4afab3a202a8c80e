"""Which curves share a chart, and where they and its ticks go. Places are percentages."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rainband_coordinator.console.curves import Key, Sample, Series

MOST_CHARTS = 24
_LARGEST = 1e150
"""Values are drawn no further out than this, so that no sum of them overflows."""
_TITLES = {
    ("train", "loss"): "Training loss",
    ("train", "lr"): "Learning rate",
    ("train", "throughput"): "Samples per second",
    ("train", "push_norm"): "Norm of a push",
}


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: list[float]
    is_log: bool = False

    @classmethod
    def around(cls, low: float, high: float) -> "Axis":
        """It starts and ends on a tick."""
        low, high = _bounded(low), _bounded(high)
        if low > 1 / _LARGEST and high > 200 * low:
            first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
            stride = math.ceil((last - first) / 5)
            ticks = [10.0**power for power in range(first, last + stride, stride)]
            return cls(ticks[0], ticks[-1], ticks, is_log=True)
        if high - low <= max(1e-4 * abs(high), 1 / _LARGEST):  # flat
            low, high = sorted((0.0, 1.5 * high if abs(high) > 1 / _LARGEST else 1.0))
        gap = _round_gap((high - low) / 5)
        ticks = [gap * n for n in range(math.floor(low / gap), math.ceil(high / gap - 1e-9) + 1)]
        return cls(ticks[0], ticks[-1], ticks)

    @classmethod
    def up_to(cls, high: float) -> "Axis":
        gap = max(_round_gap(max(high, 1) / 5), 1)
        return cls(0, max(high, 1), [gap * n for n in range(int(max(high, 1) / gap) + 1)])

    def place(self, value: float) -> float:
        scale = math.log if self.is_log else float
        share = (scale(_bounded(value)) - scale(self.low)) / (scale(self.high) - scale(self.low))
        return round(100 * share, 2)

    @property
    def labels(self) -> list[tuple[float, str]]:
        return [(self.place(tick), _label(tick)) for tick in self.ticks]


class Line(NamedTuple):
    label: str
    colour: int
    samples: Sequence[Sample]


@dataclass(frozen=True)
class Chart:
    title: str
    lines: Sequence[Line]
    x: Axis
    y: Axis

    def places(self, line: Line) -> list[tuple[float, float]]:
        return [self._place(sample.step, sample.mean) for sample in line.samples]

    def band(self, line: Line) -> list[tuple[float, float]]:
        """The outline of all the values behind the line. Empty if it shows each of them."""
        if all(sample.low == sample.high for sample in line.samples):
            return []
        top = [self._place(sample.step, sample.high) for sample in line.samples]
        return top + [self._place(sample.step, sample.low) for sample in reversed(line.samples)]

    def readings(self, line: Line) -> str:
        """What the pointer shows for each of `places`."""
        return " ".join(f"{sample.step:.0f}:{sample.mean:.5g}" for sample in line.samples)

    def _place(self, step: float, value: float) -> tuple[float, float]:
        return self.x.place(step), round(100 - self.y.place(value), 2)


def charts(runs: Iterable[tuple[str, Series]]) -> list[Chart]:
    """One for each series, with a line for each named run that has it."""
    lines: defaultdict[Key, list[Line]] = defaultdict(list)
    for colour, (name, series) in enumerate(runs):
        for key, samples in series.items():
            lines[key].append(Line(name, colour, samples))
    steps = (line.samples[-1].step for own in lines.values() for line in own)
    x = Axis.up_to(max(steps, default=0))
    drawn = []
    kept = sorted(lines, key=lambda key: (key not in _TITLES, _order(key)))[:MOST_CHARTS]
    for kind, name in sorted(kept, key=_order):
        own = lines[kind, name]
        low = min(sample.low for line in own for sample in line.samples)
        high = max(sample.high for line in own for sample in line.samples)
        is_amount = (kind, name) in (("train", "throughput"), ("train", "lr"))
        y = Axis.around(min(low, 0) if is_amount else low, high)
        title = _TITLES.get((kind, name), f"Evaluation {name}" if kind == "eval" else name)
        drawn.append(Chart(title, own, x, y))
    return drawn


def _order(key: Key) -> tuple[int, bool, str]:
    kind, name = key
    group = 0 if key == ("train", "loss") else {"eval": 1, "train": 2}.get(kind, 3)
    return group, name == "push_norm" or (kind == "eval" and name != "loss"), name


def _bounded(value: float) -> float:
    return min(max(value, -_LARGEST), _LARGEST)


def _round_gap(least: float) -> float:
    unit = 10.0 ** math.floor(math.log10(least))
    return next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least * 0.999)


def _label(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e3 * size:
            return f"{value / size:.6g}{suffix}"
    return f"{value:.6g}".replace("e-0", "e-").replace("e+", "e")
