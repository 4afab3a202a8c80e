"""Adds up the micro-batches of a batch that is computed a little at a time."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from rainband_worker.device.device import Number
from rainband_worker.model.objective import is_zero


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
                self._sums[index] = self._plus(index, grad, weight)

    @contextmanager
    def ending(self, weight: Number) -> Iterator[Number]:
        """For the last backward pass, which then leaves each parameter with the whole batch's
        gradient as it goes, ready to be sent. Gives the batch's weight."""
        self._total = total = self._weight + weight
        share = _inverse(total)

        def whole(index: int, grads: tuple[Tensor | None]) -> tuple[Tensor] | None:
            if (grad := grads[0]) is None:
                return None
            return (self._plus(index, grad, weight).mul_(share).to(grad.dtype),)

        # A hook on the tensor itself would also see a nested `torch.autograd.grad`.
        trained = (pair for pair in enumerate(self._parameters) if pair[1].requires_grad)
        accumulators = {index: get_gradient_edge(each).node for index, each in trained}
        with ExitStack() as hooks:
            for index, node in accumulators.items():
                hooks.enter_context(node.register_prehook(partial(whole, index)))
            yield total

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

    def _plus(self, index: int, grad: Tensor, weight: Number) -> Tensor:
        """The parameter's sum so far, which it takes out, with one more gradient."""
        wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
        weighted: Tensor = _weighted(wide, weight)
        total = self._sums.pop(index, None)
        return weighted if total is None else total.add_(weighted)


def _weighted(value: Any, weight: Number) -> Any:
    """A weight on a GPU may be 0 without our knowing, and the mean that goes with it NaN."""
    if isinstance(weight, Tensor) and isinstance(value, Tensor) and not value.is_sparse:
        return torch.where(weight > 0, value * weight, 0)
    return value * weight


def _inverse(weight: Number) -> Number:
    if isinstance(weight, Tensor):
        return torch.where(weight > 0, 1 / weight, 0)
    return 1 / weight if weight else 0.0
