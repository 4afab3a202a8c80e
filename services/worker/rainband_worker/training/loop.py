"""The `run` object that a training loop is written on, and the built-in loop."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import MappingProxyType
from typing import Any, SupportsFloat

import torch
from torch import Tensor, nn

from rainband.errors import ModelError
from rainband.hooks import Hook
from rainband.job.plan import Plan
from rainband_worker.link.results import Number
from rainband_worker.model.model_file import ModelFile
from rainband_worker.model.objective import Objective, is_zero, weight_of
from rainband_worker.modes.replica import Replica
from rainband_worker.training.driver import Driver
from rainband_worker.training.micro_batches import MicroBatchSum

_ONCE = "run.step(loss) must be called once for each batch of run.batches()"


class _NoResult(BaseException):
    """Skips the code after a loop, which would take a paused or stale model for the result."""


class TrainingRun:
    """`rainband.hooks.TrainingRun` documents what a model file may use of it."""

    def __init__(
        self, driver: Driver, replica: Replica, plan: Plan, hooks: Sequence[Hook], own_loop: bool
    ) -> None:
        self._driver, self._hooks, self._own_loop = driver, hooks, own_loop
        self._replica, self._plan = replica, plan
        self._sum = MicroBatchSum(self._replica.trained)
        self._open: tuple[Any, int] | None = None
        """The micro-batch that awaits its step, and its count of samples."""
        self._whole = self._last = True
        self._reads_gradients = any(type(h).after_batch is not Hook.after_batch for h in hooks)
        for hook in hooks:
            hook.run = self

    @property
    def model(self) -> nn.Module:
        return self._replica.module

    @property
    def device(self) -> torch.device:
        return self._replica.device.torch

    @property
    def params(self) -> Mapping[str, Any]:
        return MappingProxyType(self._plan.spec.params)

    @property
    def step_index(self) -> int:
        return self._plan.step_of(self._driver.batch)

    @property
    def epoch(self) -> int:
        return self._plan.epoch_of(self._driver.batch)

    @property
    def total_steps(self) -> int:
        return self._plan.total_steps

    def batches(self) -> Iterator[Any]:
        if self._open or not self._last:
            raise ModelError(_ONCE)
        while micro_batches := self._driver.next_batch():
            for number, (micro_batch, samples) in enumerate(micro_batches, start=1):
                self._whole, self._last = len(micro_batches) == 1, number == len(micro_batches)
                batch = self._replica.device.place(micro_batch)
                for hook in self._hooks:
                    replacement = hook.before_batch(batch, self.model)
                    batch = batch if replacement is None else replacement
                self._open = batch, samples
                yield batch
                if self._open:
                    raise ModelError(f"{_ONCE}; to leave one out, call run.step(0, weight=0)")
        if self._own_loop and not self._driver.take_result():
            raise _NoResult

    def step(self, loss: SupportsFloat, weight: SupportsFloat | None = None) -> None:
        if self._open is None:
            raise ModelError(_ONCE)
        (batch, samples), self._open = self._open, None
        for hook in self._hooks:
            hook.after_batch(batch, self.model)
        if self._own_loop or self._hooks:
            self._replica.check_frozen()
        mean, total = _number("loss", loss), weight_of(weight, samples)
        if not self._whole:
            self._sum.add(mean, total)
            if not self._last:
                return
            mean, total = self._sum.finish()
        if is_zero(total):  # a mean over nothing, which is usually NaN
            self._replica.clear_gradients()
        if self._driver.finish_batch(mean, total):
            for hook in self._hooks:
                hook.after_exchange(self.model)

    def log(self, **values: SupportsFloat) -> None:
        self._driver.note({name: _number(name, value) for name, value in values.items()})

    def backward(self, loss: Tensor) -> None:
        """As `loss.backward()` right before `step`, which lets the push start meanwhile."""
        if self._whole and not self._reads_gradients:
            self._driver.expect_backward()
        loss.backward()

    def drive(self, loop: Callable[["TrainingRun"], object]) -> None:
        """Runs the loop until this generation is over."""
        with suppress(_NoResult):
            loop(self)
        if not self._driver.is_done:
            self._open, self._last = None, True
            self._sum.finish()
            self._driver.stop_run()


def built_in_loop(objective: Objective, run: TrainingRun) -> None:
    for batch in run.batches():
        loss, weight = objective.loss(run.model, batch)
        if not is_zero(weight_of(weight, 1)):
            run.backward(loss)
        run.step(loss, weight)


def build_hooks(file: ModelFile) -> list[Hook]:
    build = file.optional("build_hooks")
    hooks = build() if build else []
    if not isinstance(hooks, list | tuple) or not all(isinstance(hook, Hook) for hook in hooks):
        raise file.wrong("build_hooks", hooks, "a list of rainband.Hook objects")
    return list(hooks)


def _number(name: str, value: SupportsFloat) -> Number:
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
