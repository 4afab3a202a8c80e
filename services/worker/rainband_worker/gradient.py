"""Collects the parameters' gradients in a flat buffer, for a push."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from rainband_worker.replica import Replica

Finish = Callable[[int, Tensor, Tensor], object]
"""Takes a parameter's index and its whole gradient, and writes what is pushed into the view."""


def copy_gradient(index: int, gradient: Tensor, view: Tensor) -> None:
    if gradient is not view:
        view.copy_(gradient)


class Gradient:
    def __init__(self, replica: Replica) -> None:
        self._parameters = replica.parameters
        self.parcel = replica.new_parcel()
        self._views = replica.views(self.parcel)
        self._present = bytearray(len(self._views))
        """For each parameter, whether its view holds a gradient."""
        self._finished: set[int] = set()
        self._early: tuple[Finish, Callable[[int], None]] | None = None
        self._accumulations: list[int] | None = [0] * len(self._views)
        """Counted on the first batch. Reentrant checkpointing can make it more than one."""
        self._settles_at_once = [False] * len(self._views)
        self.reopened = False
        """A gradient grew after it had been passed on as final."""
        for index, parameter in enumerate(self._parameters):
            parameter.register_post_accumulate_grad_hook(partial(self._accumulated, index))

    def clear(self) -> None:
        self._present = bytearray(len(self._views))
        self._finished.clear()
        self._early, self.reopened = None, False

    def finish_early(self, finish: Finish, then: Callable[[int], None]) -> None:
        """During the next backward pass, finishes each gradient as soon as it is there."""
        self._early = finish, then

    @torch.no_grad()
    def add(self) -> None:
        """For a batch that is not the push's last. The first is copied, which spares a zeroing."""
        for index, parameter in enumerate(self._parameters):
            if parameter.grad is not None:
                copy_gradient(index, self._total(index, parameter.grad), self._views[index])
                self._present[index] = 1

    @torch.no_grad()
    def finish(self, finish: Finish) -> bytes:
        """Makes the buffer whole, and returns the push's mask."""
        self._early = None
        if self._accumulations is not None and any(self._accumulations):
            self._settles_at_once = [count == 1 for count in self._accumulations]
            self._accumulations = None
        for index, (parameter, view) in enumerate(zip(self._parameters, self._views, strict=True)):
            if index in self._finished:
                if parameter.grad is not None:
                    view.add_(parameter.grad)
                    self.reopened, self._settles_at_once[index] = True, False
            elif parameter.grad is not None:
                self._finish(index, parameter.grad, finish)
            elif self._present[index]:
                finish(index, view, view)
            else:
                view.zero_()
        return b"" if all(self._present) else bytes(self._present)

    def _accumulated(self, index: int, parameter: Tensor) -> None:
        if self._accumulations is not None:
            self._accumulations[index] += 1
        elif self._early and self._settles_at_once[index] and index not in self._finished:
            finish, then = self._early
            assert parameter.grad is not None
            self._finish(index, parameter.grad, finish)
            parameter.grad = None  # the next layer's can then use its memory, which is in cache
            then(index)

    def _finish(self, index: int, grad: Tensor, finish: Finish) -> None:
        finish(index, self._total(index, grad), self._views[index])
        self._present[index] = 1
        self._finished.add(index)

    def _total(self, index: int, grad: Tensor) -> Tensor:
        if self._present[index]:
            return self._views[index].add_(grad)
        return grad.to_dense() if grad.is_sparse else grad
