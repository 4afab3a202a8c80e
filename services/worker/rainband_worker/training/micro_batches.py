"""Adds up the micro-batches of a batch that is computed a little at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rainband_worker.link.results import Number
from rainband_worker.model.objective import is_zero


class MicroBatchSum:
    """Each backward pass is of its own mean, so its gradient is weighted afterwards."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self._parameters = parameters
        self._sums: dict[int, Tensor] = {}
        self._loss: Number = 0.0
        self._weight: Number = 0.0

    @torch.no_grad()
    def add(self, loss: Number, weight: Number) -> None:
        """Takes the gradients off the parameters."""
        for index, parameter in enumerate(self._parameters):
            grad, parameter.grad = parameter.grad, None
            if grad is not None and not is_zero(weight):
                wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
                weighted = _weighted(wide, weight)
                total = self._sums.setdefault(index, weighted)
                if total is not weighted:
                    total.add_(weighted)
        if not is_zero(weight):
            self._loss, self._weight = self._loss + _weighted(loss, weight), self._weight + weight

    @torch.no_grad()
    def finish(self) -> tuple[Number, Number]:
        """Puts the whole batch's gradients on the parameters, and gives its loss and weight."""
        sums, loss, weight = self._sums, self._loss, self._weight
        self._sums, self._loss, self._weight = {}, 0.0, 0.0
        share = _inverse(weight)
        for index, total in sums.items():
            parameter = self._parameters[index]
            parameter.grad = total.mul_(share).to(parameter.dtype)
        return loss * share, weight


def _weighted(value: Any, weight: Number) -> Any:
    """A weight on a GPU may be 0 without our knowing, and the mean that goes with it NaN."""
    if isinstance(weight, Tensor) and isinstance(value, Tensor) and not value.is_sparse:
        return torch.where(weight > 0, value * weight, 0)
    return value * weight


def _inverse(weight: Number) -> Number:
    if isinstance(weight, Tensor):
        return torch.where(weight > 0, 1 / weight, 0)
    return 1 / weight if weight else 0.0
