"""The `run` object that a training loop is written on, and the built-in loop."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from types import MappingProxyType
from typing import Any, SupportsFloat

import torch
from torch import Tensor, nn

from rainband.errors import ModelError
from rainband.hooks import Hook
from rainband.spec import Synchronous
from rainband.text import encodable
from rainband.trainer.code.objective import is_zero, weight_of
from rainband.trainer.code.tracebacks import users_traceback
from rainband.trainer.data.batches import MicroBatches
from rainband.trainer.device.device import Number
from rainband.trainer.driving import Driving, Stepping
from rainband.trainer.micro_batches import MicroBatchSum
from rainband.trainer.model.replica import Replica
from rainband.trainer.modes.gradient import has_users_hooks
from rainband.trainer.optim.schedule_length import hold_at_its_end
from rainband.trainer.own_steps import OwnSteps, check_no_scaler
from rainband.trainer.setup import Setup

_ONCE = "run.step(loss) must be called once for each batch of run.batches()"
_ONCE_IN_A_STEP = "step.backward(loss) must be called once for each batch of a step"


class NoResult(BaseException):
    """Skips the code after a loop, which would take a paused or stale model for the result."""


class TrainingRun:
    """`rainband.hooks.TrainingRun` documents what a model file may use of it."""

    def __init__(
        self, driver: Driving, setup: Setup, replica: Replica, name: str, id_: str
    ) -> None:
        self.name, self.id = name, id_
        self._driver, self._setup, self._replica = driver, setup, replica
        self._solver, self._plan, self._hooks = setup.solver, setup.plan, setup.hooks
        hooks, solver = setup.hooks, setup.solver
        self._optimizers, self.kept = (
            list(solver.optimizers),
            [*solver.optimizers, *solver.schedulers],
        )
        self.needs_stepping = self._is_stopping = False
        self._has_result: bool | None = None
        self._sum = MicroBatchSum(self._replica.trained)
        self._open: tuple[Any, int] | None = None
        """The micro-batch that awaits its step, and its count of samples."""
        self._micro_batches: MicroBatches = []
        self.on_host: Any = None
        """The open micro-batch as it was loaded, unless a hook may have changed it."""
        self._whole = self._last = True
        self._own_weights: deque[float | None] = deque(maxlen=2)
        """Of the latest batches, while the loop calls `backward` itself; None if on the device."""
        self.has_begun, self._may_remark = False, setup.plan.spec.workers > 1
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
        return _one_or_all(self._optimizers)

    @property
    def scheduler(self) -> Any:
        self._stepping("run.scheduler")
        return _one_or_all(self._solver.schedulers)

    @property
    def is_lead(self) -> bool:
        return self._driver.is_lead()

    @property
    def files(self) -> Path:
        return self._driver.files()

    def keep(self, **objects: Any) -> None:
        driver, trained = self._stepping("run.keep"), set(map(id, self._replica.trained))
        inventory = self._replica.inventory
        for name, kept in objects.items():
            groups = kept.param_groups if isinstance(kept, torch.optim.Optimizer) else ()
            if any(p.requires_grad and id(p) not in trained for g in groups for p in g["params"]):
                raise ModelError(
                    f"{name} has a parameter that the run does not train, whose gradient would not "
                    "be averaged; make it part of the model, with requires_grad from the start"
                )
            if groups and kept not in self._solver.optimizers:
                driver.stepper.give_way(name, kept)
            listed = {id(p) for g in groups for p in g["params"]}
            inventory.dormant |= {k: v for k, v in inventory.frozen.items() if id(v) in listed}
            check_no_scaler(name, kept)
            hold_at_its_end(kept)
            driver.kept.add(name, kept)
            if not any(each is kept for each in self.kept):
                self.kept.append(kept)

    def steps(self) -> Iterator["Step"]:
        driver = self._stepping("run.steps()")
        if self._once == _ONCE_IN_A_STEP:
            raise ModelError(
                "run.steps() was called twice, but it goes through all epochs at once; remove the "
                "loop around it, and read step.epoch"
            )
        self._begin(may_change=self._plan.mode.workers_step)
        self._once = _ONCE_IN_A_STEP
        driver.leave_steps_to_loop()
        watch = OwnSteps(self._replica.trained, self.kept)
        with watch.watching():
            while not self._is_stopping and driver.begin_step():
                step = Step(self, driver, self._serve_step(driver, watch))
                watch.before_step()
                yield step
                if not step.is_over:
                    raise ModelError(
                        f"the loop went on before the batches of step {step.index} had ended; "
                        "every worker must go through `for batch in step` to its end"
                    )
                watch.after_step()
                driver.end_step()
        self._conclude()

    def stop(self) -> None:
        self._is_stopping = True

    def batches(self) -> Iterator[Any]:
        if isinstance(self._driver, Stepping) and self._driver.stepper.loops_own:
            raise ModelError(
                "run.batches() would never step the optimizer that the loop keeps; write the loop "
                "on run.steps()"
            )
        self._begin(may_change=not self._setup.own_loop)
        for batch in self._serve(lambda: None if self._is_stopping else self._driver.next_batch()):
            yield batch
            for parameter in self._replica.inventory.unoptimized:
                parameter.grad = None  # only now, as that optimizer may step after `run.step`
        self._conclude()

    def step(self, loss: SupportsFloat, weight: SupportsFloat | None = None) -> None:
        if self._open:
            total = weight_of(weight, self._open[1], self._replica.device)
            self._own_weights.append(None if isinstance(total, Tensor) else total)
        self._end_batch(loss, weight)

    def _end_batch(self, loss: SupportsFloat, weight: SupportsFloat | None) -> None:
        if self._open is None:
            raise ModelError(self._once)
        (batch, samples), self._open = self._open, None
        for hook in self._hooks:
            hook.after_batch(batch, self.model)
        self._replica.check_frozen()
        self._solver.check_groups()
        mean, total = _number("loss", loss), weight_of(weight, samples, self._replica.device)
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
        """As `loss.backward()` and then `step`, but with nothing in between that needs checking."""
        self._own_weights.clear()
        device = self._replica.device
        if self._open and not is_zero(total := weight_of(weight, self._open[1], device)):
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
        self._end_batch(loss, weight)

    def share(self) -> float:
        """The open micro-batch's part of the samples that make one update."""
        assert self._open is not None
        if isinstance(self._plan.mode, Synchronous):
            batches = self._plan.batches_of(self._driver.step)
            return self._open[1] / sum(map(self._setup.batches.size_of, batches))
        return self._open[1] / sum(samples for _, samples in self._micro_batches)

    def go_through(self) -> None:
        """The model file's loop, or the built-in one."""
        if loop := self._setup.recipe.train_loop:
            loop(self)
        else:
            objective = self._setup.objective
            for batch in self.batches():
                self.learn(*objective.loss(self.model, batch, self.share, self.on_host))

    def finish(self) -> None:
        """After the user's code, which may have left its loop early."""
        if not self._driver.is_done:
            self._open, self._last = None, True
            self._sum.finish()
            self._driver.stop_run()
            self._export()
        elif self._setup.own_loop and self._has_result:
            self._mention_late_changes()

    def _may_add_during_backward(self) -> bool:
        """Not if the user's code is to see the last micro-batch's own gradient."""
        trained = self._replica.trained
        is_seen = self._reads_gradients or has_users_hooks(trained)
        return not is_seen and all(parameter.grad is None for parameter in trained)

    def _begin(self, may_change: bool) -> None:
        was_begun, self.has_begun = self.has_begun, True
        if not (may_change or was_begun):
            with self._replica.changes.set_aside() as held:
                for name in held.edits:
                    who, where = "train_loop", "in build_model"
                    if self._plan.spec.script:
                        who, where = "the script", "before rainband.prepare"
                    raise ModelError(
                        f"{who} changed {name} before its first batch, which a worker that "
                        f"joins later would do again; make the change {where}"
                    )

    def _serve_step(self, driver: Stepping, watch: OwnSteps) -> Iterator[Any]:
        watch.before_batches()
        for batch in self._serve(driver.batch_of_step):
            yield batch
            if self._plan.mode.workers_step and not self._open:
                watch.after_batch()
        watch.after_batches()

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
                if self._whole and (weights := self._own_weights):
                    guess = weights[0] if weights[0] == weights[-1] else None
                    self._driver.expect_backward(guess, is_final=False)
                yield batch
                if self._open:
                    call = self._once.partition("(")[0]
                    raise ModelError(f"{self._once}; to leave one out, call {call}(0, weight=0)")

    def _conclude(self) -> None:
        if not self._driver.is_done:
            self._driver.stop_run()
        if self._setup.own_loop and not self._take_result():
            raise NoResult
        self._export()

    def _take_result(self) -> bool:
        if self._has_result is None:
            self._has_result = self._driver.take_result()
            if self._has_result:
                self._replica.release()
        return self._has_result

    def _export(self) -> None:
        export, self._setup.export = self._setup.export, None
        if export and self.is_lead and self._take_result():
            try:
                export(self.model, self.files)
            except Exception as error:  # failing the run now would only withhold the model
                report = users_traceback(error, self._setup.recipe.path.parent)
                print(f"export failed, so its files may be missing: {report}", flush=True)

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

    def _stepping(self, member: str) -> Stepping:
        if not isinstance(self._driver, Stepping):
            raise ModelError(
                f"{member} needs mode synchronous with optimizer_on: workers, or mode diloco, "
                "elastic or averaging"
            )
        self.needs_stepping = True
        return self._driver


class Step:
    """`rainband.hooks.Step` documents it."""

    def __init__(self, run: TrainingRun, driver: Stepping, batches: Iterator[Any]) -> None:
        self._driver, self._batches = driver, batches
        self.index, self.epoch, self.backward = run.step_index, run.epoch, run.learn
        self.loss = math.nan
        self.is_over = False

    def __iter__(self) -> Iterator[Any]:
        for batch in self._batches:  # noqa: UP028 (`yield from` would close them at a `break`)
            yield batch
        if not self.is_over:
            self.loss, self.is_over = self._driver.loss, True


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
