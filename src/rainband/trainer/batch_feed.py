"""Hands a loop its batches, a micro-batch at a time, and takes each one's loss and gradients."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, SupportsFloat

from torch import Tensor

from rainband.errors import ModelError
from rainband.hooks import Hook
from rainband.spec import Synchronous
from rainband.trainer.code.objective import is_zero, weight_of
from rainband.trainer.data.batches import MicroBatches
from rainband.trainer.device.device import Number
from rainband.trainer.driver import Driver
from rainband.trainer.micro_batches import MicroBatchSum
from rainband.trainer.modes.gradient import has_users_hooks
from rainband.trainer.setup import Setup


class BatchFeed:
    def __init__(self, driver: Driver, setup: Setup) -> None:
        self._driver, self._replica = driver, driver.replica
        self._plan, self._batches, self._hooks = setup.plan, setup.batches, setup.hooks
        self._sum = MicroBatchSum(self._replica.trained)
        self._open: tuple[Any, int] | None = None
        """The micro-batch that awaits its loss, and its count of samples."""
        self._micro_batches: MicroBatches = []
        self.on_host: Any = None
        """The open micro-batch as it was loaded, unless a hook may have changed it."""
        self._whole = self._last = True
        self.losses: list[Number] = []
        """Of the latest batch's micro-batches."""
        self.is_trial = self.is_serving = False
        self.scale = 1.0
        """By which a GradScaler has multiplied the open micro-batch's loss."""
        self._own_weights: deque[float | None] = deque(maxlen=2)
        """Of the latest batches, while the loop calls `backward` itself; None if on the device."""
        self._may_remark = max(setup.plan.spec.processes, setup.plan.batches_per_step) > 1
        self._reads_gradients = any(
            type(hook).after_batch is not Hook.after_batch for hook in self._hooks
        )

    @property
    def is_open(self) -> bool:
        return self._open is not None

    def serve(self, next_batch: Callable[[], MicroBatches | None]) -> Iterator[Any]:
        while micro_batches := self.take_batch(next_batch):
            yield from self.serve_one(micro_batches)

    def take_batch(self, next_batch: Callable[[], MicroBatches | None]) -> MicroBatches | None:
        if self._open or not self._last:
            raise ModelError(self._once_for_each)
        return next_batch()

    def serve_one(self, micro_batches: MicroBatches, is_trial: bool = False) -> Iterator[Any]:
        """Of a trial, only the `losses` are noted."""
        self._micro_batches, self.losses, self.is_trial = micro_batches, [], is_trial
        self.is_serving = True
        for number, (micro_batch, samples) in enumerate(micro_batches, start=1):
            self._whole, self._last = len(micro_batches) == 1, number == len(micro_batches)
            batch = self._replica.device.place(micro_batch)
            for hook in self._hooks:
                replacement = hook.before_batch(batch, self._replica.module)
                batch = batch if replacement is None else replacement
            self._open, self.on_host = (batch, samples), None if self._hooks else micro_batch
            if self._whole and (weights := self._own_weights) and not is_trial:
                guess = weights[0] if weights[0] == weights[-1] else None
                self._driver.expect_backward(guess, is_final=False)
            yield batch
            if self._open:
                way_out = f"to leave one out, call {self._call}(0, weight=0)"
                raise ModelError(f"{self._once_for_each}; {way_out}")
        self.is_trial = self.is_serving = False

    def backward(self, loss: Tensor, weight: SupportsFloat | None = None) -> None:
        """As `loss.backward()` and then `take`, but with nothing in between that needs checking."""
        self._own_weights.clear()
        device, counts = self._replica.device, not self.is_trial
        if self._open and counts and not is_zero(total := weight_of(weight, self._open[1], device)):
            with ExitStack() as stack:
                if self._whole:
                    self._driver.expect_backward(total, is_final=not self._reads_gradients)
                elif self._last and self._may_add_during_backward():
                    total = stack.enter_context(self._sum.ending(total))
                    self._driver.expect_backward(total, is_final=True)
                try:
                    loss.backward()
                except Exception:  # a loop may catch it, as it does when memory runs out
                    self._driver.give_up_backward()
                    raise
        elif self.is_trial and not self._last and isinstance(loss, Tensor) and loss.requires_grad:
            loss.backward()  # only to free its activations, as the next micro-batch needs the room
            self._replica.clear_gradients()
        self._end(loss, weight)

    def take(self, loss: SupportsFloat, weight: SupportsFloat | None) -> None:
        """After the loop's own backward pass."""
        if self._open and not self.is_trial:
            total = weight_of(weight, self._open[1], self._replica.device)
            self._own_weights.append(None if isinstance(total, Tensor) else total)
        self._end(loss, weight)

    def share(self) -> float:
        """The open micro-batch's part of the samples that make one update."""
        assert self._open is not None
        if isinstance(self._plan.mode, Synchronous):
            batches = self._plan.batches_of(self._driver.step)
            return self._open[1] / sum(map(self._batches.size_of, batches))
        return self._open[1] / sum(samples for _, samples in self._micro_batches)

    def abandon(self) -> None:
        """The loop has been left, perhaps in the middle of a batch."""
        self._open, self._last = None, True
        self.is_trial = self.is_serving = False
        self._sum.finish()

    @property
    def _call(self) -> str:
        return "step.backward" if self._driver.loop_steps else "run.step"

    @property
    def _once_for_each(self) -> str:
        batches = "a step" if self._driver.loop_steps else "run.batches()"
        return f"{self._call}(loss) must be called once for each batch of {batches}"

    def _end(self, loss: SupportsFloat, weight: SupportsFloat | None) -> None:
        if self._open is None:
            raise ModelError(self._once_for_each)
        (batch, samples), self._open = self._open, None
        scale, self.scale, mean = self.scale, 1.0, one_number("loss", loss)
        self.losses.append(mean := mean if scale == 1 else mean / scale)
        if self.is_trial:
            return
        for hook in self._hooks:
            hook.after_batch(batch, self._replica.module)
        self._replica.check_frozen()
        self._driver.stepper.check_groups()
        total = weight_of(weight, samples, self._replica.device)
        if not self._whole:
            self._sum.add(mean, total)
            if not self._last:
                return
            mean, total = self._sum.finish()
        if is_zero(total):  # a mean over nothing, which is usually NaN
            self._replica.clear_gradients()
        self._driver.finish_batch(mean, total, scale)
        if self._may_remark and (name := self._driver.copied_buffer):
            self._may_remark = False
            print(
                f"the buffer {name} changes in training, and gets one worker's copy; if it is a "
                "statistic of the batches, name it in averaged_buffers(model)",
                flush=True,
            )

    def _may_add_during_backward(self) -> bool:
        """Not if the user's code is to see the last micro-batch's own gradient."""
        trained = self._replica.trained
        is_seen = self._reads_gradients or has_users_hooks(trained)
        return not is_seen and all(parameter.grad is None for parameter in trained)


def one_number(name: str, value: SupportsFloat) -> Number:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.detach().clone()
    try:
        if not isinstance(value, str | bytes):
            return float(value)
    except (TypeError, ValueError, RuntimeError):
        pass
    shape = getattr(value, "shape", None)
    found = type(value).__name__ + (f" of shape {tuple(shape)}" if shape else "")
    raise ModelError(f"{name} must be one number, and is a {found}")
