"""Which of a replica's weights the user's code has changed outside any optimizer's step.

An outer step enlarges a change, and repeats it through its momentum. That suits training, but not
a clamp, a pruning mask, or values that are set from the first batch.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from rainband.spec import RunSpec
from rainband.trainer.model.signs import RESIDUE, data_of, listen

_OURS = -1
"""Among the numbers of an optimizer's hooks."""


class EditedWeights:
    """Whatever else changes the weights comes after a `look`, and is followed by `rebase`.

    A write may change nothing, or be undone. So a tensor that has been written once is compared
    with a copy from then on. Only `take` waits for the device.
    """

    def __init__(self, parameters: Sequence[Tensor], spec: RunSpec, fragments: int) -> None:
        self._parameters, self._pushes = parameters, _pushes_for_an_edit(spec)
        self._homes = [parameter.data_ptr() for parameter in parameters]
        self._unsent: list[dict[int, int]] = [{} for _ in range(fragments)]
        """By parameter: how many of that fragment's next pushes have a part of an edit."""
        self._written: set[int] = set()
        self._are_alike: dict[int, Tensor] = {}
        self._open_steps = 0
        self.rebase()
        for index, parameter in enumerate(parameters):
            listen(parameter, partial(self._touch, index))
        self._hooks = list(map(torch.compiler.disable, (self._begin_step, self._end_step)))
        register_optimizer_step_pre_hook(torch.compiler.disable(self._go_inside_hooks))

    def rebase(self) -> None:
        self._marks = [parameter._version for parameter in self._parameters]
        self._before = {index: data_of(self._parameters[index]).clone() for index in self._written}

    def look(self) -> None:
        """Outside any optimizer's step."""
        pairs, self._open_steps = enumerate(zip(self._parameters, self._marks, strict=True)), 0
        written = {index for index, (parameter, mark) in pairs if parameter._version != mark}
        self._written |= written
        self._note([index for index in written if index not in self._before])
        for index, before in self._before.items():
            after, rounding = data_of(self._parameters[index]), 2 * torch.finfo(before.dtype).eps
            is_alike = after.isclose(before, rounding, RESIDUE).all()
            self._are_alike[index] = is_alike & self._are_alike.get(index, True)

    def take(self, fragments: Sequence[int]) -> list[int]:
        """Those whose change in a push of these fragments is not the optimizer's alone."""
        self.look()
        self.rebase()
        compared, self._are_alike = self._are_alike, {}
        verdicts = torch.stack(list(compared.values())).tolist() if compared else []
        self._note([index for index, alike in zip(compared, verdicts, strict=True) if not alike])
        edited = {index for fragment in fragments for index in self._unsent[fragment]}
        for fragment in fragments:
            self._unsent[fragment] = {i: n - 1 for i, n in self._unsent[fragment].items() if n > 1}
        return sorted(edited)

    def _note(self, edited: Sequence[int]) -> None:
        for unsent in self._unsent:
            unsent.update(dict.fromkeys(edited, self._pushes))

    def _touch(self, index: int) -> None:
        """Its `.data` is about to be used. In an evaluation it has other weights than its own."""
        parameter = self._parameters[index]
        if self._open_steps or index in self._before or parameter._version != self._marks[index]:
            return
        if parameter.data_ptr() == self._homes[index]:
            self._before[index] = data_of(parameter).clone()

    def _go_inside_hooks(self, optimizer: Optimizer, *_: object) -> None:
        """What the user's own hooks change is an edit too."""
        before: Any = optimizer._optimizer_step_pre_hooks
        after: Any = optimizer._optimizer_step_post_hooks
        before[_OURS], after[_OURS] = self._hooks
        before.move_to_end(_OURS)
        after.move_to_end(_OURS, last=False)

    def _begin_step(self, *_: object) -> None:
        if not self._open_steps:  # one optimizer may step another
            self.look()
        self._open_steps += 1

    def _end_step(self, *_: object) -> None:
        self._open_steps = max(self._open_steps - 1, 0)
        self.rebase()


def _pushes_for_an_edit(spec: RunSpec) -> int:
    """A codec holds a part of it back for later ones."""
    if spec.compression == "topk":
        return 1 + math.ceil(1 / spec.topk_fraction)
    return 1 if spec.compression == "none" else 2
