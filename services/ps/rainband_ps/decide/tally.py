"""A run's progress: the counts that are checkpointed, and the points of its curves."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import replace

from rainband.job.means import weighted_sum
from rainband.job.plan import Plan
from rainband.job.position import RunPosition
from rainband.records import Point
from rainband.rpc.decode import encode_point
from rainband.v1 import run_pb2
from rainband.v1.shard_pb2 import BatchResult

_MAX_UNSENT_POINTS = 100_000  # what an absent coordinator can cost in memory
_POINTS_IN_DOUBT = 2_000  # the newest reported, to send again if the report may have been lost
_OPEN_NOTES = 4_096  # in steps; a replica hands in its notes a lease at a time


class Tally:
    """Counts batches as they take effect. Where they do so out of order, a step is the next
    step's worth of batches, whichever those are."""

    def __init__(self, plan: Plan, position: RunPosition) -> None:
        self._plan = plan
        self.position = replace(position, reverted=False, is_scored=False)
        self._count = position.frontier + len(position.settled)
        self.steps = plan.step_of(self._count)
        self.points: deque[Point] = deque(maxlen=_MAX_UNSENT_POINTS)
        self._reported: deque[Point] = deque(maxlen=_POINTS_IN_DOUBT)
        self.latest: Point | None = None
        """Of the last step that had any weight."""
        self.evaluations: list[Point] = []
        self._notes: dict[int, defaultdict[str, list[float]]] = {}
        self._origin: float | None = None
        self._step: list[BatchResult] = []

    def start(self, now: float) -> None:
        if self._origin is None:
            self._origin = now - self.position.seconds

    def apply(self, results: Iterable[BatchResult], now: float) -> None:
        for result in results:
            self.position.samples += samples_in(self._plan, result)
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

    def evaluated(self, step: int, values: dict[str, float], is_final: bool) -> None:
        position = self.position
        position.evaluations += 1
        position.eval, position.eval_step, position.is_scored = values, step, is_final
        self.evaluations.append(point := Point("eval", step, values))
        if position.is_on_the_curve:
            self.points.append(point)

    def take_points(self, again: bool) -> list[run_pb2.Point]:
        """For a report. `again` says that the reports before it may have been lost."""
        points = [*self._reported, *self.points] if again else list(self.points)
        self._reported.extend(self.points)
        self.points.clear()
        return list(map(encode_point, points))

    def take_points_to_save(self) -> list[run_pb2.Point]:
        """A checkpoint brings the points since the last, as no rollback will compute them again."""
        points = [*self._reported, *self.points]
        self._reported.clear()
        return list(map(encode_point, points))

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
            if self._plan.has_dataset:
                values["samples"] = position.samples
            values["seconds"] = position.seconds
            if norms := [r.push_norm for r in results if r.HasField("push_norm")]:
                values["push_norm"] = max(norms)
            self.latest = Point("train", self.steps, values)
            self.points.append(self.latest)


def samples_in(plan: Plan, result: BatchResult) -> int:
    return result.samples or len(plan.positions(result.batch))


def progress_of(plan: Plan, position: RunPosition) -> run_pb2.Progress:
    steps = plan.step_of(position.frontier + len(position.settled))
    has_best = position.reverted or position.best_step == plan.total_steps
    return run_pb2.Progress(
        steps=steps,
        total_steps=plan.total_steps,
        samples=position.samples if plan.has_dataset else 0,  # or else they count batches
        skipped=position.skipped,
        frontier=position.frontier,
        seconds=position.seconds,
        loss=position.loss,
        eval=position.eval,
        eval_step=position.eval_step if position.eval and not position.is_scored else None,
        best_step=position.best_step if has_best else None,
        epoch=min(steps, plan.total_steps - 1) // plan.steps_per_epoch,
    )
