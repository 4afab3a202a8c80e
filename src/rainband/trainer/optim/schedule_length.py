"""What becomes of the schedulers that a worker keeps, when their run is made longer."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau

from rainband.trainer.optim.schedule import Schedule

_OF_A_SCHEDULER = ("optimizer", "last_epoch", "state_dict", "load_state_dict")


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
            if isinstance(each, LRScheduler) or all(hasattr(each, name) for name in _OF_A_SCHEDULER)
            if not isinstance(each, ReduceLROnPlateau)
        ]

    def state_dict(self) -> dict[str, int]:
        return {"total_steps": self._total_steps}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        if state["total_steps"] != self._total_steps:
            for scheduler, first_count, schedule in self._schedules:
                schedule.seek(_count(scheduler) - first_count)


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


def _count(scheduler: LRScheduler) -> int:
    """Of its steps. A ChainedScheduler does not count them, but its parts do."""
    counter = scheduler if hasattr(scheduler, "last_epoch") else vars(scheduler)["_schedulers"][0]
    return counter.last_epoch
