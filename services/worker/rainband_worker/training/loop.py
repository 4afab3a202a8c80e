"""The `run` object that a training loop is written on, and the built-in loop."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import MappingProxyType
from typing import Any, SupportsFloat

import torch
from torch import Tensor, nn

from rainband.errors import ModelError
from rainband.hooks import Hook
from rainband.job.plan import Plan
from rainband.spec import Synchronous
from rainband.text import encodable
from rainband_worker.link.results import Number
from rainband_worker.model.batches import MicroBatches
from rainband_worker.model.model_file import ModelFile
from rainband_worker.model.objective import Objective, is_zero, weight_of
from rainband_worker.model.solver import Solver
from rainband_worker.modes.replica import Replica
from rainband_worker.training.driver import Driver
from rainband_worker.training.micro_batches import MicroBatchSum
from rainband_worker.training.step_driver import StepDriver

_ONCE = "run.step(loss) must be called once for each batch of run.batches()"
_ONCE_IN_A_STEP = "step.backward(loss) must be called once for each batch of a step"


class _NoResult(BaseException):
    """Skips the code after a loop, which would take a paused or stale model for the result."""


class TrainingRun:
    """`rainband.hooks.TrainingRun` documents what a model file may use of it."""

    def __init__(
        self,
        driver: Driver,
        replica: Replica,
        solver: Solver,
        plan: Plan,
        hooks: Sequence[Hook],
        own_loop: bool,
    ) -> None:
        self._driver, self._hooks, self._own_loop = driver, hooks, own_loop
        self._replica, self._solver, self._plan = replica, solver, plan
        self._sum = MicroBatchSum(self._replica.trained)
        self._open: tuple[Any, int] | None = None
        """The micro-batch that awaits its step, and its count of samples."""
        self._micro_batches: MicroBatches = []
        self.on_host: Any = None
        """The open micro-batch as it was loaded, unless a hook may have changed it."""
        self._whole = self._last = True
        self._has_begun, self._may_remark = False, plan.spec.workers > 1
        self._once = _ONCE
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
        return self._driver.step

    @property
    def epoch(self) -> int:
        return self._driver.step // self._plan.steps_per_epoch

    @property
    def total_steps(self) -> int:
        return self._plan.total_steps

    @property
    def optimizer(self) -> Any:
        self._stepping("run.optimizer")
        return _one_or_all(self._solver.optimizers)

    @property
    def scheduler(self) -> Any:
        self._stepping("run.scheduler")
        return _one_or_all(self._solver.schedulers)

    def keep(self, **objects: Any) -> None:
        driver, trained = self._stepping("run.keep"), set(map(id, self._replica.trained))
        for name, kept in objects.items():
            groups = kept.param_groups if isinstance(kept, torch.optim.Optimizer) else ()
            if any(p.requires_grad and id(p) not in trained for g in groups for p in g["params"]):
                raise ModelError(
                    f"{name} has a parameter that the run does not train, whose gradient would not "
                    "be averaged; make it part of the model, with requires_grad from the start"
                )
            if groups and kept not in self._solver.optimizers:
                driver.stepper.give_way(name, kept)
            listed, inventory = (
                {id(p) for g in groups for p in g["params"]},
                self._replica.inventory,
            )
            inventory.dormant |= {k: v for k, v in inventory.frozen.items() if id(v) in listed}
            driver.kept.add(name, kept)

    def steps(self) -> Iterator["Step"]:
        driver = self._stepping("run.steps()")
        driver.loop_steps, self._once = True, _ONCE_IN_A_STEP
        self._replica.changes.settle()
        while driver.begin_step():
            step = Step(self, driver, self._serve(driver.batch_of_step))
            yield step
            if not step.is_over:
                raise ModelError(
                    f"the loop went on before the batches of step {step.index} had ended; "
                    "every worker must go through `for batch in step` to its end"
                )
            driver.end_step()
        self._conclude()

    def batches(self) -> Iterator[Any]:
        if self._own_loop and not self._has_begun:
            self._has_begun = True
            with self._replica.changes.set_aside() as held:
                for name in held.edits:
                    raise ModelError(
                        f"train_loop changed {name} before its first batch, which a worker that "
                        "joins later would do again; make the change in build_model"
                    )
        for batch in self._serve(self._driver.next_batch):
            yield batch
            for parameter in self._replica.inventory.unoptimized:
                parameter.grad = None  # only now, as that optimizer may step after `run.step`
        self._conclude()

    def step(self, loss: SupportsFloat, weight: SupportsFloat | None = None) -> None:
        if self._open is None:
            raise ModelError(self._once)
        (batch, samples), self._open = self._open, None
        for hook in self._hooks:
            hook.after_batch(batch, self.model)
        self._replica.check_frozen()
        self._solver.check_groups()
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
        if self._may_remark and (name := self._replica.changes.untrained.copied_buffer):
            self._may_remark = False
            print(
                f"the buffer {name} changes in training, and gets one worker's copy; if it is a "
                "statistic of the batches, name it in averaged_buffers(model)",
                flush=True,
            )

    def log(self, **values: SupportsFloat) -> None:
        self._driver.note({encodable(name): _number(name, value) for name, value in values.items()})

    def learn(self, loss: Tensor, weight: SupportsFloat | None = None) -> None:
        """As `loss.backward()` and then `step`, but the push can start during the former."""
        if self._open and not is_zero(total := weight_of(weight, self._open[1])):
            if self._whole and not self._reads_gradients:
                self._driver.expect_backward(total)
            loss.backward()
        self.step(loss, weight)

    def share(self) -> float:
        """The open micro-batch's part of the samples that make one update."""
        assert self._open is not None
        if isinstance(self._plan.mode, Synchronous):
            batches = self._plan.batches_of(self._driver.step)
            return self._open[1] / sum(len(self._plan.positions(batch)) for batch in batches)
        return self._open[1] / sum(samples for _, samples in self._micro_batches)

    def drive(self, loop: Callable[["TrainingRun"], object]) -> None:
        """Runs the loop until this generation is over."""
        with suppress(_NoResult):
            loop(self)
            if self._own_loop and self._driver.is_done:
                self._mention_late_changes()
        if not self._driver.is_done:
            self._open, self._last = None, True
            self._sum.finish()
            self._driver.stop_run()

    def _serve(self, next_batch: Callable[[], MicroBatches | None]) -> Iterator[Any]:
        if self._open or not self._last:
            raise ModelError(self._once)
        while micro_batches := next_batch():
            self._micro_batches = micro_batches
            for number, (micro_batch, samples) in enumerate(micro_batches, start=1):
                self._whole, self._last = len(micro_batches) == 1, number == len(micro_batches)
                batch = self._replica.device.place(micro_batch)
                for hook in self._hooks:
                    replacement = hook.before_batch(batch, self.model)
                    batch = batch if replacement is None else replacement
                self._open, self.on_host = (batch, samples), None if self._hooks else micro_batch
                yield batch
                if self._open:
                    call = self._once.partition("(")[0]
                    raise ModelError(f"{self._once}; to leave one out, call {call}(0, weight=0)")

    def _conclude(self) -> None:
        if self._own_loop and not self._driver.take_result():
            raise _NoResult

    def _mention_late_changes(self) -> None:
        try:
            late = self._replica.changes.take_back(audit=True)
            names = [*late.edits, *late.untrained]
        except ModelError:
            names = ["the model"]
        if names:
            print(
                f"{names[0]} was changed after the loop, and the result is without that", flush=True
            )

    def _stepping(self, member: str) -> StepDriver:
        if not isinstance(self._driver, StepDriver):
            raise ModelError(f"{member} needs mode synchronous with optimizer_on: workers")
        return self._driver


class Step:
    """`rainband.hooks.Step` documents it."""

    def __init__(self, run: TrainingRun, driver: StepDriver, batches: Iterator[Any]) -> None:
        self._driver, self._batches = driver, batches
        self.index, self.epoch, self.backward = run.step_index, run.epoch, run.learn
        self.loss = math.nan
        self.is_over = False

    def __iter__(self) -> Iterator[Any]:
        for batch in self._batches:  # noqa: UP028 (`yield from` would close them at a `break`)
            yield batch
        if not self.is_over:
            self.loss, self.is_over = self._driver.loss, True


def built_in_loop(objective: Objective, run: TrainingRun) -> None:
    for batch in run.batches():
        run.learn(*objective.loss(run.model, batch, run.share, run.on_host))


def build_hooks(file: ModelFile) -> list[Hook]:
    build = file.optional("build_hooks")
    hooks = build() if build else []
    if not isinstance(hooks, list | tuple) or not all(isinstance(hook, Hook) for hook in hooks):
        raise file.wrong("build_hooks", hooks, "a list of rainband.Hook objects")
    return list(hooks)


def _one_or_all(items: Sequence[Any]) -> Any:
    return list(items) if len(items) > 1 else next(iter(items), None)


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
