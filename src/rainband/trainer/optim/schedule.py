"""Keeps a replica's own schedulers at the run's step, whichever of the batches it is given."""

import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from rainband.errors import ModelError

_SCHEDULED_KEYS = ("lr", "momentum", "betas")
_REMEMBERED_STEPS = 64
_WAY_OUT = "set the rate from step.index or step.epoch, or use mode synchronous"


def check_follows_steps(name: str, scheduler: LRScheduler, steps: int | None) -> None:
    """It should have been stepped so often, if that is known."""
    if isinstance(scheduler, ReduceLROnPlateau):
        raise ModelError(f"each replica would lower its own rate with {name}; {_WAY_OUT}")
    if steps is not None and getattr(scheduler, "last_epoch", steps) != steps:
        raise ModelError(
            f"in a replica mode, the loop must step {name} once at every step; {_WAY_OUT}"
        )


class Schedules:
    """The loop steps them once a batch, but a fast worker has several batches of a step."""

    def __init__(self, schedulers: Mapping[str, LRScheduler]) -> None:
        for name, scheduler in schedulers.items():
            check_follows_steps(name, scheduler, None)
        self._schedulers = schedulers
        self._groups = [g for each in schedulers.values() for g in each.optimizer.param_groups]
        self._states = {0: self._snapshot()}
        self._counts: Sequence[int | None] = ()
        if schedulers:
            warnings.filterwarnings("ignore", r".*`optimizer\.step\(\)`")

    def seek(self, step: int) -> None:
        start = max(known for known in self._states if known <= step)
        states, values = deepcopy(self._states[start])
        for scheduler, state in zip(self._schedulers.values(), states, strict=True):
            scheduler.load_state_dict(state)
        for group, own in zip(self._groups, values, strict=True):
            group.update(own)
        for _ in range(start, step):
            for scheduler in self._schedulers.values():
                scheduler.step()
        if step != start:
            self._states[step] = self._snapshot()
        if len(self._states) > _REMEMBERED_STEPS:
            del self._states[next(filter(None, self._states))]
        self._counts = [getattr(each, "last_epoch", None) for each in self._schedulers.values()]

    def check_stepped_once(self) -> None:
        """Since `seek`, which could not know of any other rhythm."""
        for (name, scheduler), count in zip(self._schedulers.items(), self._counts, strict=True):
            check_follows_steps(name, scheduler, None if count is None else count + 1)

    def _snapshot(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        values = [{k: group[k] for k in _SCHEDULED_KEYS if k in group} for group in self._groups]
        return deepcopy(([each.state_dict() for each in self._schedulers.values()], values))
