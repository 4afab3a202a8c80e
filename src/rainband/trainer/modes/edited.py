"""Which of a replica's weights the user's code has changed outside any optimizer's step.

An outer step enlarges a change, and repeats it through its momentum. That suits training, but not
a clamp, a pruning mask, or values that are set from the first batch.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from rainband.trainer.model.signs import data_of, listen


class EditedWeights:
    """It waits for the device only in `take`, and only if some code has used a weight's `.data`."""

    def __init__(self, parameters: Sequence[Tensor], fragments: int) -> None:
        self._parameters = parameters
        self._unsent: list[set[int]] = [set() for _ in range(fragments)]
        self._before: dict[int, Tensor] = {}
        """Copies of those whose `.data` has been used, which is most often only read."""
        self._differ: dict[int, Tensor] = {}
        self._open_steps, self._marks = 0, self._versions()
        for index, parameter in enumerate(parameters):
            listen(parameter, partial(self._touch, index))
        register_optimizer_step_pre_hook(self._begin_step)
        register_optimizer_step_post_hook(self._end_step)

    def look(self) -> None:
        """Outside any optimizer's step, and before anything but the user's code changes them."""
        marks, self._marks, self._open_steps = self._marks, self._versions(), 0
        if marks != self._marks:
            self._note([index for index, mark in enumerate(marks) if mark != self._marks[index]])
        while self._before:
            index, before = self._before.popitem()
            differs = (before != data_of(self._parameters[index])).any()
            self._differ[index] = differs | self._differ.get(index, False)

    def take(self, fragments: Sequence[int]) -> list[int]:
        """Those that have been edited since the last push of any of these."""
        self.look()
        differ, self._differ = self._differ, {}
        verdicts = torch.stack(list(differ.values())).tolist() if differ else []
        self._note([index for index, differs in zip(differ, verdicts, strict=True) if differs])
        edited = {index for fragment in fragments for index in self._unsent[fragment]}
        for fragment in fragments:
            self._unsent[fragment].clear()
        return sorted(edited)

    def _note(self, edited: Sequence[int]) -> None:
        for unsent in self._unsent:
            unsent.update(edited)

    def _versions(self) -> list[int]:
        return [parameter._version for parameter in self._parameters]

    def _touch(self, index: int) -> None:
        if not self._open_steps and index not in self._before:
            self._before[index] = data_of(self._parameters[index]).clone()

    def _begin_step(self, *_: object) -> None:
        if not self._open_steps:  # one optimizer may step another
            self.look()
        self._open_steps += 1

    def _end_step(self, *_: object) -> None:
        self._open_steps, self._marks = max(self._open_steps - 1, 0), self._versions()
