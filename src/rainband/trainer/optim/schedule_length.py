"""Schedulers that were built for another length than their run has."""

import warnings
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau, SequentialLR

from rainband.job.plan import Plan
from rainband.trainer.code.refusal import refusal
from rainband.trainer.optim.schedule import Schedule

_OF_A_SCHEDULER = ("optimizer", "last_epoch", "state_dict", "load_state_dict")
_EARLY_STEPS = 16
"""A schedule is judged only at its start, so a run that is under way goes on as it began."""
_MOST_PROBES = 20_000


class ScheduleLength:
    """The length that schedulers were built for. It is kept, and loaded, after them.

    A scheduler's saved state holds its length too, so the state of a shorter run would bring the
    old schedule back. Each is then started afresh instead, and stepped as often as it had been.
    """

    def __init__(self, schedulers: Sequence[Any], total_steps: int) -> None:
        """They have just been built."""
        self._total_steps = total_steps
        self._schedules = [
            (each, getattr(each, "last_epoch", 0), Schedule([each.optimizer], [each]))
            for each in schedulers
            if count_of(each) is not None
        ]

    def state_dict(self) -> dict[str, int]:
        return {"total_steps": self._total_steps}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        if state["total_steps"] != self._total_steps:
            for scheduler, first_count, schedule in self._schedules:
                schedule.seek((count_of(scheduler) or 0) - first_count)


def hold_at_its_end(scheduler: object) -> None:
    """A loop's own OneCycleLR would raise in a run that is longer than it was built for."""
    if type(scheduler) is OneCycleLR:  # an attribute would get into its state, and be pickled
        scheduler.__class__ = _HeldOneCycleLR


class _HeldOneCycleLR(OneCycleLR):
    def step(self, epoch: int | None = None) -> None:
        if self.last_epoch < self.total_steps:
            super().step(epoch)
        else:
            self.last_epoch += 1
            message = f"OneCycleLR has had its {self.total_steps:,} steps"
            warnings.warn(f"{message}, so the rate stays where it ended", stacklevel=2)


class LengthWatch:
    """Checks the length of each scheduler that a loop steps in both of its first two steps."""

    def __init__(self, plan: Plan, epochs: int | None) -> None:
        self._plan, self._epochs, self._steps = plan, epochs, 0
        self._counts: list[tuple[object, int]] = []

    def before_step(self, objects: Iterable[object]) -> None:
        """Any schedulers are among the `objects`."""
        candidates = [each for each, _ in self._counts] if self._steps else objects
        self._counts = [(each, n) for each in candidates if (n := count_of(each)) is not None]

    def after_step(self) -> None:
        self._steps += 1
        self._counts = [(each, n) for each, n in self._counts if count_of(each) == n + 1]
        while self._steps == 2 and self._counts:
            check_schedule_length(self._counts.pop()[0], self._plan, self._epochs)


def check_schedule_length(scheduler: Any, plan: Plan, epochs: int | None = None) -> None:
    """Refuses one that the loop steps at every step, but that was sized by the run's batches.

    It goes by the rates that a copy gives. `epochs` are those that the script was written for.
    Any other length may be meant, and so may this one if `max_steps` cuts the run short.
    """
    spec, steps, count = plan.spec, plan.total_steps, count_of(scheduler)
    is_cut_short = spec.max_steps == steps
    if is_cut_short or plan.steps_per_epoch == 1 or count is None or count > _EARLY_STEPS:
        return
    epochs = epochs or spec.epochs or 1
    batches = epochs * plan.batches_per_epoch
    # Room for a count that leaves out each short batch, and for a warm-up that comes on top.
    least, most = batches - epochs - 1 - batches // 100, batches + 1 + batches // 10
    if (least := max(least, steps + steps // 4 + 1)) > batches:
        return
    with warnings.catch_warnings(action="ignore"):
        # As far again, since a rate that falls in stairs seems to have ended on each of them.
        course = _course(_rates_ahead(scheduler, count, 2 * most))
    end, last = course[-1] if course else (0, 0.0)
    second_half = (abs(rate - last) for step, rate in course if step >= end // 2)
    # One that only tends to a limit ends wherever floats can no longer tell the difference.
    if least <= end <= most and max(second_half) > max(rate for _, rate in course) / 1000:
        raise refusal(
            f"the {type(scheduler).__name__.removeprefix('_Held')} schedule takes about {end:,} "
            f"steps, as if it were sized by len(loader), but a step is {plan.batches_per_step} "
            f"batches and the run ends after {steps:,}; build it after rainband.prepare, with "
            "run.steps_per_epoch in place of len(loader), or with run.total_steps as its length"
        )


def count_of(scheduler: object) -> int | None:
    """Of its steps, if it is a scheduler. A ChainedScheduler counts none, but its parts do."""
    if isinstance(scheduler, ReduceLROnPlateau) or not _is_scheduler(scheduler):
        return None
    [counter, *_] = vars(scheduler).get("_schedulers") or [None]
    return getattr(scheduler, "last_epoch", getattr(counter, "last_epoch", None))


def _is_scheduler(value: object) -> bool:
    return isinstance(value, LRScheduler) or all(hasattr(value, name) for name in _OF_A_SCHEDULER)


def _course(rates: Iterator[tuple[int, float]]) -> list[tuple[int, float]]:
    """The steps at which the rate changes, until it has fallen and would rise again."""
    course: list[tuple[int, float]] = []
    has_fallen = False
    for step, rate in rates:
        before = course[-1][1] if course else -1.0
        if rate > before and has_fallen:
            break
        if rate != before:
            has_fallen |= rate < before
            course.append((step, rate))
    return course


def _rates_ahead(scheduler: Any, count: int, last: int) -> Iterator[tuple[int, float]]:
    """Of every step, or of evenly spaced ones if they are many."""
    stride = last // _MOST_PROBES + 1
    with suppress(Exception):  # many have no rate beyond their end
        groups = _detached(scheduler.optimizer.param_groups, None)
        twin = _detached(scheduler, SimpleNamespace(param_groups=groups, step=None))
        for step in range(count + 1, last, stride):
            if stride == 1:
                twin.step()
            else:
                _jump(twin, step)
            yield step, sum(max(float(group["lr"]), 0) for group in groups)


def _jump(scheduler: Any, step: int) -> None:
    if isinstance(scheduler, SequentialLR):
        part = bisect_right(scheduler._milestones, step)
        _jump(scheduler._schedulers[part], step - [0, *scheduler._milestones][part])
    else:
        scheduler.step(step)


def _detached(value: Any, optimizer: object) -> Any:
    """A copy that steps `optimizer`. A deep one would hold the model, and all that a rule does."""
    if type(value) in (list, tuple):
        return type(value)(_detached(each, optimizer) for each in value)
    if type(value) is dict:
        return {k: _detached(v, optimizer) for k, v in value.items() if k != "params"}
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if hasattr(value, "param_groups"):
        return optimizer
    if _is_scheduler(value):
        twin = copy(value)
        vars(twin).update(_detached(vars(value), optimizer))
        vars(twin).pop("step", None)  # a wrapper there would step the original
        return twin
    return copy(value) if callable(value) else value
