"""The schedulers that a replica's own loop steps, which must follow the run's step all the same."""

from collections.abc import Mapping

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from rainband.trainer.code.refusal import refusal
from rainband.trainer.optim.schedule import Schedule

_WAY_OUT = "set the rate from step.index or step.epoch, or use mode synchronous"


def check_follows_steps(name: str, scheduler: LRScheduler, steps: int | None) -> None:
    """It should have been stepped so often, if that is known."""
    if isinstance(scheduler, ReduceLROnPlateau):
        raise refusal(f"each replica would lower its own rate with {name}; {_WAY_OUT}")
    if steps is not None and getattr(scheduler, "last_epoch", steps) != steps:
        raise refusal(
            f"in a replica mode, the loop must step {name} once at every step; {_WAY_OUT}"
        )


class LoopSchedulers:
    """The loop steps them once a batch, but a fast worker has several batches of a step."""

    def __init__(self, schedulers: Mapping[str, LRScheduler]) -> None:
        for name, scheduler in schedulers.items():
            check_follows_steps(name, scheduler, None)
        self._schedulers = schedulers
        optimizers = dict.fromkeys(each.optimizer for each in schedulers.values())
        self.schedule = Schedule(list(optimizers), list(schedulers.values()))
        self._counts: list[int | None] = []

    def seek(self, step: int) -> None:
        self.schedule.seek(step)
        self._counts = [getattr(each, "last_epoch", None) for each in self._schedulers.values()]

    def check_stepped_once(self) -> None:
        """Since `seek`, which could not know of any other rhythm."""
        for (name, scheduler), count in zip(self._schedulers.items(), self._counts, strict=True):
            check_follows_steps(name, scheduler, None if count is None else count + 1)
