"""A run's progress: the counts that are checkpointed, and the points of its curves."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from rainband.job.plan import Plan
from rainband.records import Point
from rainband_ps.decide.turns import BatchResult

_MAX_UNSENT_POINTS = 100_000  # what an absent coordinator can cost in memory
_OPEN_NOTES = 4_096  # in steps; a replica hands in its notes a lease at a time


@dataclass
class RunPosition:
    """What a checkpoint holds besides tensors."""

    frontier: int = 0
    settled: list[int] = field(default_factory=list)
    """The settled batches above the frontier."""
    samples: int = 0
    skipped: int = 0
    seconds: float = 0.0
    loss: float | None = None
    eval: dict[str, float] = field(default_factory=dict)
    eval_step: int = 0
    best: float | None = None
    """With early stopping: the metric's best value, at `best_step`."""
    best_step: int | None = None
    since_best: int = 0
    reverted: bool = False
    """The weights are those of `best_step`."""


class Tally:
    """Counts batches as they take effect. Where they do so out of order, a step is the next
    step's worth of batches, whichever those are."""

    def __init__(self, plan: Plan, position: RunPosition) -> None:
        self._plan = plan
        self.position = replace(position, reverted=False)
        self._count = position.frontier + len(position.settled)
        self.steps = plan.step_of(self._count)
        self.points: deque[Point] = deque(maxlen=_MAX_UNSENT_POINTS)
        self.evaluations: list[Point] = []
        self._notes: dict[int, defaultdict[str, list[float]]] = {}
        self._origin: float | None = None
        self._step: list[BatchResult] = []

    def start(self, now: float) -> None:
        if self._origin is None:
            self._origin = now - self.position.seconds

    def apply(self, results: Iterable[BatchResult], now: float) -> None:
        for result in results:
            self.position.samples += len(self._plan.positions(result.batch))
            self._step.append(result)
            self._advance(now)

    def skip(self, batches: int, now: float) -> None:
        for _ in range(batches):
            self.position.skipped += 1
            self._advance(now)

    def note(self, step: int, values: Mapping[str, float]) -> None:
        """A step's point is the mean of its notes so far, and replaces the one before."""
        notes = self._notes.setdefault(step, defaultdict(list))
        for name, value in values.items():
            notes[name].append(value)
        self.points.append(Point("log", step, {k: sum(v) / len(v) for k, v in notes.items()}))
        if len(self._notes) > _OPEN_NOTES:
            del self._notes[next(iter(self._notes))]

    def evaluated(self, step: int, values: dict[str, float]) -> None:
        self.points.append(point := Point("eval", step, values))
        self.evaluations.append(point)
        if step >= self.position.eval_step:
            self.position.eval, self.position.eval_step = values, step

    def _advance(self, now: float) -> None:
        self._count += 1
        if self._origin is not None:
            self.position.seconds = now - self._origin
        if self._plan.step_of(self._count) == self.steps:
            return
        self.steps += 1
        results, self._step = self._step, []
        if (weight := sum(result.weight for result in results)) > 0:
            position = self.position
            position.loss = weighted_sum((r.loss, r.weight) for r in results) / weight
            values = {"loss": position.loss, "lr": results[-1].rate}
            values.update(samples=position.samples, seconds=position.seconds)
            if norms := [r.push_norm for r in results if r.push_norm is not None]:
                values["push_norm"] = max(norms)
            self.points.append(Point("train", self.steps, values))


def weighted_sum(pairs: Iterable[tuple[float, float]]) -> float:
    """Of (value, weight) pairs, with the same result in any order."""
    terms = [value * weight for value, weight in pairs if weight]
    try:
        return math.fsum(terms)
    except (OverflowError, ValueError):  # it refuses to add infinities of both signs
        return math.nan
