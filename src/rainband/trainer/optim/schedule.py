"""Takes schedulers to any step of a run, although a scheduler can only go one step forward.

A worker needs that when it is given batches of several steps in any order, and when a run is made
longer than its schedulers were built for.
"""

import warnings
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from rainband.tensors.optimizers import GroupValues
from rainband.trainer.code.refusal import refusal
from rainband.trainer.optim.groups import Group, groups_of, holds, read_values, write_value

_REMEMBERED_STEPS = 1024


@dataclass(frozen=True)
class _Mark:
    """What the schedulers had made of the groups at one step, and of themselves."""

    values: list[GroupValues]
    states: list[dict[str, Any]]


class Schedule:
    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        schedulers: Sequence[Any],
        rebuild: Callable[[], Sequence[Any]] | None = None,
    ) -> None:
        """The schedulers have just been built.

        With `rebuild`, nobody else steps or reads them. They then need no `state_dict`, since only
        their values have to go back to an earlier step.
        """
        self._optimizers, self._schedulers, self._rebuild = optimizers, schedulers, rebuild
        self._marks = {0: self._mark()}
        """Of step 0, and of the latest steps that the schedulers have reached, in order."""
        self._scheduled = {
            (number, "lr"): values["lr"]
            for number, values in enumerate(self.first_values)
            if "lr" in values
        }
        """By group and key: the values that the schedulers move, as they were last set."""
        # For good, since each change of the filters makes every other warning appear again.
        warnings.filterwarnings("ignore", r".*`optimizer\.step\(\)`")

    @property
    def first_values(self) -> list[GroupValues]:
        return self._marks[0].values

    def seek(self, step: int) -> None:
        """Whatever the schedulers do not set belongs to the optimizer or the user, and stays."""
        if step not in self._marks or step + 1 not in self._marks:
            self._replay(step + 1)  # one step more shows which values the next one will move
        self._load_states(self._marks[step])
        self.set_values(self._marks[step].values)

    def rewind(self) -> None:
        """To where the schedulers were built, for the caller to step them itself."""
        self._load_states(self._marks[0])
        self.set_values(self.first_values)
        for group, values in zip(groups_of(self._optimizers), self.first_values, strict=True):
            for key in (key for key in values if key.endswith(("_lr", "_momentum"))):
                write_value(group, key, values[key])  # such as `initial_lr`, which they put there

    def set_values(self, values: Sequence[GroupValues]) -> None:
        groups = groups_of(self._optimizers)
        self._scheduled = {(number, key): values[number][key] for number, key in self._scheduled}
        for (number, key), value in self._scheduled.items():
            write_value(groups[number], key, value)

    def moves(self, group: Group, key: str) -> bool:
        groups = groups_of(self._optimizers)
        return any(groups[number] is group and own == key for number, own in self._scheduled)

    def allow(self, number: int, key: str) -> None:
        """The optimizer itself has set that value."""
        if (number, key) in self._scheduled:
            self._scheduled[number, key] = read_values(groups_of(self._optimizers))[number].get(key)

    def check_not_set_by_hand(self) -> None:
        groups = groups_of(self._optimizers)
        for (number, key), value in self._scheduled.items():
            if not holds(groups[number], key, value):
                raise refusal(
                    f"the optimizer's {key} was set by hand, but build_scheduler sets it too, from "
                    "the step alone; put the change into the scheduler, as with LambdaLR, or use "
                    "mode synchronous with optimizer_on workers"
                )

    def _replay(self, last: int) -> None:
        """The schedulers see none of what the optimizer or the user has put into the groups."""
        groups = groups_of(self._optimizers)
        live = [dict(group) for group in groups]
        if last <= next(reversed(self._marks)):
            self._marks = {0: self._marks[0]}
            self._schedulers = self._rebuild() if self._rebuild else self._schedulers
        reached, mark = next(reversed(self._marks.items()))
        self._load_states(mark)
        for group, values in zip(groups, mark.values, strict=True):
            group.update(values)  # many schedulers go on from the group's rate
        for step in range(reached + 1, last + 1):
            for scheduler in self._schedulers:
                scheduler.step()
            if last - step < _REMEMBERED_STEPS:
                self._remember(step)
        for group, own in zip(groups, live, strict=True):
            group.update(own)

    def _remember(self, step: int) -> None:
        mark = self._marks[step] = self._mark()
        for number, (values, first) in enumerate(zip(mark.values, self.first_values, strict=True)):
            for key in (key for key in first if values.get(key) != first[key]):
                self._scheduled.setdefault((number, key), first[key])
        if len(self._marks) > _REMEMBERED_STEPS + 1:
            del self._marks[next(filter(None, self._marks))]

    def _mark(self) -> _Mark:
        states = [] if self._rebuild else [each.state_dict() for each in self._schedulers]
        return _Mark(read_values(groups_of(self._optimizers)), self._copied(states))

    def _copied(self, states: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """A state may hold another scheduler, whose copy must still set the same optimizer."""
        return deepcopy(states, {id(each): each for each in self._optimizers})

    def _load_states(self, mark: _Mark) -> None:
        for scheduler, state in zip(self._schedulers, self._copied(mark.states), strict=False):
            scheduler.load_state_dict(state)
