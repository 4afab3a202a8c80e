"""Collects the parameters' gradients in a flat buffer, for a push."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from rainband_worker.device.kernels import Momentum
from rainband_worker.modes.replica import Replica


class Gradient:
    def __init__(self, replica: Replica) -> None:
        self._parameters = replica.parameters
        self.flat = replica.new_flat()
        self._kernels = replica.device.kernels
        self.momentum: Callable[[int], Momentum | None] = lambda index: None
        """By parameter: what to apply to its whole gradient before it is pushed."""
        self.share: float | None = None
        """If batches are averaged and not summed: the latest one's share of the weight so far."""
        self._views = replica.views(self.flat)
        self._present = bytearray(len(self._views))
        """For each parameter, whether its view holds a gradient."""
        self._finished: set[int] = set()
        self._early: Callable[[int], None] | None = None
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

    def finish_early(self, then: Callable[[int], None]) -> None:
        """During the next backward pass, finishes each gradient as soon as it is there."""
        # Not if the user has such hooks too, since theirs may read or change any gradient.
        if all(len(p._post_accumulate_grad_hooks or ()) == 1 for p in self._parameters):
            self._early = then

    @torch.no_grad()
    def add(self) -> None:
        """For a batch that is not the push's last. The first is copied, which spares a zeroing."""
        for index, parameter in enumerate(self._parameters):
            if parameter.grad is not None:
                self._take(index, parameter.grad, None)
            elif self.share and self._present[index]:
                self._views[index].mul_(1 - self.share)

    @torch.no_grad()
    def finish(self) -> bytes:
        """Makes the buffer whole, and returns the push's mask."""
        self._early = None
        if self._accumulations is not None and any(self._accumulations):
            self._settles_at_once = [count == 1 for count in self._accumulations]
            self._accumulations = None
        for index, (parameter, view) in enumerate(zip(self._parameters, self._views, strict=True)):
            if index in self._finished:
                if parameter.grad is not None:
                    view.add_(parameter.grad, alpha=self.share or 1)
                    self.reopened, self._settles_at_once[index] = True, False
            elif parameter.grad is not None:
                self._take(index, parameter.grad, self.momentum(index))
            elif self._present[index]:
                if momentum := self.momentum(index):
                    self._kernels.accumulate(view.view(-1), view.view(-1), False, momentum)
                elif self.share:
                    view.mul_(1 - self.share)
            else:
                view.zero_()
        return b"" if all(self._present) else bytes(self._present)

    def _accumulated(self, index: int, parameter: Tensor) -> None:
        if self._accumulations is not None:
            self._accumulations[index] += 1
        elif self._early and self._settles_at_once[index] and index not in self._finished:
            assert parameter.grad is not None
            self._take(index, parameter.grad, self.momentum(index))
            self._finished.add(index)
            parameter.grad = None  # the next layer's can then use its memory, which is in cache
            self._early(index)

    def _take(self, index: int, grad: Tensor, momentum: Momentum | None) -> None:
        view, add = self._views[index], bool(self._present[index])
        grad = grad.to_dense() if grad.is_sparse else grad
        if momentum:
            self._kernels.accumulate(grad.contiguous().view(-1), view.view(-1), add, momentum)
        elif self.share is None:
            (view.add_ if add else view.copy_)(grad)
        elif add:
            view.lerp_(grad, self.share)
        elif self.share < 1:
            torch.mul(grad, self.share, out=view)
        else:
            view.copy_(grad)
        self._present[index] = 1
