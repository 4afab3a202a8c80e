"""Adds up the micro-batches of a batch that is computed a little at a time."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from rainband.trainer.code.objective import is_zero
from rainband.trainer.device.device import Number


class MicroBatchSum:
    """Each backward pass is of its own mean, so its gradient is weighted afterwards."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self._parameters = parameters
        self._sums: dict[int, Tensor] = {}
        self._loss: Number = 0.0
        self._weight: Number = 0.0
        self._total: Number | None = None
        """The batch's weight, once its last backward pass has done the adding."""

    @torch.no_grad()
    def add(self, loss: Number, weight: Number) -> None:
        """Takes the gradients off the parameters."""
        if is_zero(weight):
            for parameter in self._parameters:
                parameter.grad = None
            return
        self._loss, self._weight = self._loss + _weighted(loss, weight), self._weight + weight
        for index, parameter in enumerate(self._parameters if self._total is None else ()):
            grad, parameter.grad = parameter.grad, None
            if grad is not None:
                own, earlier = _wide(grad, weight), self._sums.get(index)
                self._sums[index] = own if earlier is None else earlier.add_(own)

    @contextmanager
    def ending(self, weight: Number) -> Iterator[Number]:
        """For the last backward pass, which then leaves each parameter with the whole batch's
        gradient as it goes, ready to be sent. Gives the batch's weight.

        The sums change only once it has ended, since a loop may go on after a pass that raised.
        """
        total, left = self._weight + weight, dict(self._sums)
        share = _inverse(total)

        def whole(index: int, grads: tuple[Tensor | None]) -> tuple[Tensor] | None:
            if (grad := grads[0]) is None:
                return None
            own, earlier = _wide(grad, weight), left.pop(index, None)
            return ((own if earlier is None else earlier + own).mul_(share).to(grad.dtype),)

        # A hook on the tensor itself would also see a nested `torch.autograd.grad`.
        trained = (pair for pair in enumerate(self._parameters) if pair[1].requires_grad)
        accumulators = {index: get_gradient_edge(each).node for index, each in trained}
        with ExitStack() as hooks:
            for index, node in accumulators.items():
                hooks.enter_context(node.register_prehook(partial(whole, index)))
            yield total
        self._total, self._sums = total, left

    @torch.no_grad()
    def finish(self) -> tuple[Number, Number]:
        """Puts the whole batch's gradients on the parameters, and gives its loss and weight."""
        sums, loss = self._sums, self._loss
        weight = self._weight if self._total is None else self._total
        self._sums, self._loss, self._weight, self._total = {}, 0.0, 0.0, None
        share = _inverse(weight)
        for index, total in sums.items():
            parameter = self._parameters[index]
            parameter.grad = total.mul_(share).to(parameter.dtype)
        return loss * share, weight


def _wide(grad: Tensor, weight: Number) -> Tensor:
    """The weighted gradient, in float32 at least."""
    weighted: Tensor = _weighted(grad.to(torch.promote_types(grad.dtype, torch.float32)), weight)
    return weighted


def _weighted(value: Any, weight: Number) -> Any:
    """A weight on a GPU may be 0 without our knowing, and the mean that goes with it NaN."""
    if isinstance(weight, Tensor) and isinstance(value, Tensor) and not value.is_sparse:
        return torch.where(weight > 0, value * weight, 0)
    return value * weight


def _inverse(weight: Number) -> Number:
    if isinstance(weight, Tensor):
        return torch.where(weight > 0, 1 / weight, 0)
    return 1 / weight if weight else 0.0
