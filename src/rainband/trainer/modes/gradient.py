"""Collects the parameters' gradients for a push, each as soon as the backward pass has it."""

import weakref
from collections.abc import Callable, Iterable
from functools import cached_property, partial

import torch
from torch import Tensor

from rainband.job.plan import Plan
from rainband.trainer.device.flat import DeviceFlat
from rainband.trainer.device.kernels.choice import Momentum
from rainband.trainer.model.replica import Replica


class _OwnHook(partial[None]):
    """So that it can be told from the user's."""


def has_users_hooks(parameters: Iterable[Tensor]) -> bool:
    """Of the kind that runs as each gradient is finished, and may read or change any of them."""
    hooks = (hook for p in parameters for hook in (p._post_accumulate_grad_hooks or {}).values())
    return not all(isinstance(hook, _OwnHook) for hook in hooks)


class Gradient:
    """It lies in a flat buffer, unless it is to stay with this worker."""

    def __init__(self, plan: Plan, replica: Replica) -> None:
        self._replica, self._parameters = replica, replica.parameters
        self._device = replica.device
        self.momentum: Callable[[int], Momentum | None] = lambda index: None
        """By parameter: what to apply to its whole gradient before it is pushed."""
        self.share: float | None = None
        """If batches are averaged and not summed: the latest one's share of the weight so far."""
        self.totals: dict[int, Tensor] = {}
        """By parameter, for those that have a gradient."""
        self.stays = False
        self._finished: set[int] = set()
        self._early: Callable[[int], None] | None = None
        # The residual of topk is worth many steps, and would go with a push that is taken back.
        self._is_guess, self._may_guess = False, plan.spec.compression != "topk"
        self._repeating: set[int] = set()
        """Those that have had several gradients in one pass, as with reentrant checkpointing."""
        self._first_gradients: dict[int, weakref.ref[Tensor]] | None = {}
        """Until the first push, which shows those without sending anything too early."""
        self.reopened = False
        """A gradient changed after it had been passed on as final."""
        for index, parameter in enumerate(self._parameters):
            parameter.register_post_accumulate_grad_hook(_OwnHook(self._accumulated, index))

    @cached_property
    def flat(self) -> DeviceFlat:
        return self._replica.new_flat()

    @property
    def mask(self) -> bytes:
        present = [index in self.totals for index in range(len(self._parameters))]
        return b"" if all(present) else bytes(present)

    @property
    def has_finished_some(self) -> bool:
        return bool(self._finished)

    def clear(self, stays: bool = False) -> None:
        self.totals, self.stays = {}, stays
        self._finished.clear()
        self._is_guess = self.reopened = False
        self.expect_nothing()

    def finish_early(self, then: Callable[[int], None], is_final: bool) -> bool:
        """During the next backward pass, finishes each gradient as soon as it is there.

        Unless it `is_final`, the user's code may yet change it. It is then passed on as a guess,
        which `finish` checks, and which needs it to be a plain copy. False if nothing will be.
        """
        is_final &= not has_users_hooks(self._parameters)
        is_copy = not (self.totals or any(map(self.momentum, range(len(self._parameters)))))
        can = not (self.stays or self._finished) and (is_final or (self._may_guess and is_copy))
        if can:
            self._early, self._is_guess = then, not is_final
        return can

    def expect_nothing(self) -> None:
        """Of the next backward pass, until `finish_early`."""
        self._early = None

    @torch.no_grad()
    def add(self) -> None:
        """For a batch that is not the push's last. The first is copied, which spares a zeroing."""
        self.expect_nothing()
        for index, parameter in enumerate(self._parameters):
            if parameter.grad is not None:
                self._take(index, parameter.grad, None)
            elif self.share and index in self.totals:
                self.totals[index].mul_(1 - self.share)

    @torch.no_grad()
    def finish(self) -> None:
        """With the last batch's gradients, which are then the push's to keep."""
        self._early = self._first_gradients = None
        if self._is_guess and not self._guessed_right():
            self.totals, self._finished, self.reopened = {}, set(), True
        for index, parameter in enumerate(self._parameters):
            grad, total = parameter.grad, self.totals.get(index)
            if index in self._finished:
                if grad is not None and not self._is_guess:
                    self.totals[index].add_(grad, alpha=self.share or 1)
                    self.reopened = True
            elif grad is not None:
                self._take(index, grad, self.momentum(index), is_last=True)
            elif total is None:
                if not self.stays:
                    self._views[index].zero_()
            elif momentum := self.momentum(index):
                self._device.kernels.accumulate(total.view(-1), total.view(-1), False, momentum)
            elif self.share:
                total.mul_(1 - self.share)

    @torch.no_grad()
    def move_out(self) -> None:
        """What was to stay has to be pushed after all."""
        totals, self.stays = self.totals, False
        self.totals = {index: self._views[index].copy_(total) for index, total in totals.items()}

    @cached_property
    def _views(self) -> list[Tensor]:
        return self._replica.views(self.flat)

    def _accumulated(self, index: int, parameter: Tensor) -> None:
        if parameter.grad is None:  # a custom function may give none
            return
        if (first := self._first_gradients) is not None:
            if index in first and first[index]() is parameter.grad:
                self._repeating.add(index)
            first[index] = weakref.ref(parameter.grad)
        elif index in self._finished:
            self._repeating.add(index)
        elif self._early and index not in self._repeating:
            with torch.no_grad():
                self._take(index, parameter.grad, self.momentum(index))
            self._finished.add(index)
            if not self._is_guess:
                parameter.grad = None  # the next layer's can then use its memory, which is in cache
            self._early(index)

    def _guessed_right(self) -> bool:
        """Code that has changed a gradient once, as by clipping it, is likely to do so again."""
        gaps: list[Tensor] = []
        for index in self._finished:
            if (grad := self._parameters[index].grad) is None:
                self._may_guess = self.share == 0  # a batch with nothing in it says nothing
                return False
            gaps.append(torch.dist(self.totals[index], grad.to_dense()).float())
        [gap] = self._device.fetch([torch.stack(gaps).sum() if gaps else 0.0])()
        self._may_guess = not gap > 0 or not self._repeating.isdisjoint(self._finished)
        return gap == 0

    def _take(
        self, index: int, grad: Tensor, momentum: Momentum | None, is_last: bool = False
    ) -> None:
        grad, total = grad.to_dense() if grad.is_sparse else grad, self.totals.get(index)
        add, share = total is not None, 1 if self.share is None else self.share
        if total is None and self.stays and is_last and share == 1:
            self.totals[index] = grad.detach().contiguous()
            return
        if total is None:
            total = grad.new_empty(grad.shape) if self.stays else self._views[index]
        if momentum:
            self._device.kernels.accumulate(
                grad.contiguous().view(-1), total.view(-1), add, momentum
            )
        elif add:
            total.add_(grad) if self.share is None else total.lerp_(grad, share)
        else:
            total.copy_(grad) if share == 1 else torch.mul(grad, share, out=total)
        self.totals[index] = total
