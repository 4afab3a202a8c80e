"""The `run` object that a training loop is written on, and the built-in loop."""

import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import Any, SupportsFloat

import torch
from torch import nn

from rainband.errors import ModelError
from rainband.text import encodable
from rainband.trainer.batch_feed import BatchFeed, one_number
from rainband.trainer.code.refusal import refusal
from rainband.trainer.data.batches import MicroBatches
from rainband.trainer.driver import Driver
from rainband.trainer.ending import Ending
from rainband.trainer.keeping import Keeping
from rainband.trainer.model.result import Result
from rainband.trainer.scaling import Scaling
from rainband.trainer.setup import Setup
from rainband.trainer.sharing import Sharing
from rainband.trainer.steps import LoopEpoch, LoopStep, Serve, StepLoop


class LoopRun:
    """`rainband.hooks.TrainingRun` documents what the user's code may use of it."""

    def __init__(
        self, driver: Driver, setup: Setup, name: str, id_: str, is_plain: bool = False
    ) -> None:
        """If it `is_plain` Python, no other process will ever have a batch or the loop's state."""
        self.name, self.id, self._is_plain = name, id_, is_plain
        self._driver, self._setup, self._replica = driver, setup, driver.replica
        self._solver, self._plan = setup.solver, setup.plan
        self._feed, self._ending = BatchFeed(driver, setup), Ending(driver, setup)
        self._scaling = Scaling(driver, self._feed, setup.plan.spec.solver)
        self._keeping = Keeping(driver, setup, self._scaling, says=not is_plain)
        self._sharing: Sharing | None = None
        self._optimizers = list(self._solver.optimizers)
        self._evaluations: Counter[object] = Counter()
        """By step and line: how often `evaluate` has been called there."""
        self.kept = self._keeping.objects
        self.has_begun = self.needs_optimizer = self._is_stopping = False
        for hook in setup.hooks:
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
    def steps_per_epoch(self) -> int:
        return self._plan.steps_per_epoch

    @property
    def total_steps(self) -> int:
        return self._plan.total_steps

    @property
    def optimizer(self) -> Any:
        self._need_optimizer("run.optimizer")
        return _one_or_all(self._optimizers)

    @property
    def scheduler(self) -> Any:
        self._need_optimizer("run.scheduler")
        return _one_or_all(self._solver.schedulers)

    @property
    def is_lead(self) -> bool:
        self._keeping.minds_lead = True
        return self._driver.is_lead()

    @property
    def files(self) -> Path:
        return self._driver.files()

    def keep(self, **objects: Any) -> None:
        self._need_optimizer("run.keep")
        for name, kept in objects.items():
            self._keeping.keep(name, kept)

    def steps(self) -> Iterator[LoopStep]:
        with self._stepping("run.steps()") as loop:
            yield from loop.steps(self._goes_on)

    def epochs(self) -> Iterator[LoopEpoch]:
        with self._stepping("run.epochs()") as loop:
            yield from loop.epochs(self._goes_on, self._ending.after_loop)

    def batches(self) -> Iterator[Any]:
        """The batches of one step after another, with the driver stepping the optimizer."""
        if self._driver.stepper.loops_own:
            raise ModelError(
                "run.batches() would never step the optimizer that the loop keeps; write the loop "
                "on run.steps()"
            )
        self._begin(may_change=not self._setup.own_loop)
        is_followed = self._setup.own_loop and self._driver.has_optimizer
        serve = self._follow_variables() if is_followed else self._feed.serve
        with self._ending.around_loop(self._feed.abandon):
            for batch in serve(self._next_of_any_step):
                if is_followed:
                    self._keeping.note_step(self._driver.step)
                yield batch
                for parameter in self._replica.inventory.unoptimized:
                    parameter.grad = None  # only now, as that optimizer may step after `run.step`
            self._keeping.say_what_travels()

    def step(self, loss: SupportsFloat, weight: SupportsFloat | None = None) -> None:
        self._feed.take(loss, weight)

    def evaluate(self) -> dict[str, float]:
        self._need_optimizer("run.evaluate()")
        if not self._plan.eval_samples:
            raise ModelError("run.evaluate() needs eval_data; give that to rainband.prepare")
        if self._feed.is_serving or (
            self.has_begun and not self._driver.loop_steps and not self._driver.is_done
        ):
            raise ModelError(
                "run.evaluate() was called among a step's batches, where the workers are not at "
                "the same point; call it after `for batch in step`, in a loop on run.steps()"
            )
        lines = [(f.f_code.co_qualname, f.f_lineno) for f in self._keeping.own_code().frames()]
        self._evaluations[call := (self._driver.step, zlib.crc32(repr(lines).encode()))] += 1
        return self._driver.evaluate(f"{call[1]} {self._evaluations[call]}")

    def stop(self) -> None:
        self._is_stopping |= not self._feed.is_trial

    def log(self, **values: SupportsFloat) -> None:
        numbers = {encodable(name): one_number(name, value) for name, value in values.items()}
        if not self._feed.is_trial:
            self._driver.note(numbers)

    # The rest is not for the user's code.

    def go_through(self) -> None:
        """The model file's loop, or the built-in one."""
        if loop := self._setup.recipe.train_loop:
            loop(self)
        else:
            feed, objective = self._feed, self._setup.objective
            for batch in self.batches():
                feed.backward(*objective.loss(self.model, batch, feed.share, feed.on_host))

    def finish(self) -> Result | None:
        """After the user's code, which may have left its loop early."""
        self._feed.abandon()
        return self._ending.after_code()

    def _begin(self, may_change: bool) -> None:
        was_begun, self.has_begun = self.has_begun, True
        for name in () if may_change or was_begun else self._driver.find_changes().edits:
            who, where = "train_loop", "in build_model"
            if self._plan.spec.script:
                who, where = "the script", "before rainband.prepare"
            raise refusal(
                f"{who} changed {name} before its first batch, which a worker that joins later "
                f"would do again; make the change {where}"
            )

    @contextmanager
    def _stepping(self, member: str) -> Iterator[StepLoop]:
        self._need_optimizer(member)
        if self._driver.loop_steps:
            raise refusal(
                f"{member} was called twice, but it goes through all epochs at once; write the "
                "outer loop as `for epoch in run.epochs():`, and the inner as `for step in epoch:`"
            )
        self._begin(may_change=self._plan.mode.workers_step)
        self._keeping.begin(steps_itself=True)
        self._driver.leave_steps_to_loop()
        parts = self._feed, self._keeping, self._scaling, self._follow_variables()
        loop = StepLoop(self._driver, self._setup, *parts)
        with self._ending.around_loop(self._feed.abandon), loop.watch.watching():
            yield loop
            self._keeping.say_what_travels()

    def _follow_variables(self) -> Serve:
        if not self._keeping.has_begun:
            self._keeping.begin(steps_itself=False)
        if self._is_plain:
            return self._feed.serve
        self._sharing = self._sharing or Sharing(
            self._driver, self._feed, self._setup, self._keeping
        )
        return self._sharing.serve

    def _goes_on(self) -> bool:
        return not self._is_stopping

    def _next_of_any_step(self) -> MicroBatches | None:
        while not self._is_stopping:
            if batch := self._driver.next_batch():
                return batch
            if not self._driver.begin_step():
                break
        return None

    def _need_optimizer(self, member: str) -> None:
        if not self._driver.has_optimizer:
            raise ModelError(
                f"{member} needs mode synchronous with optimizer_on: workers, or mode diloco, "
                "elastic or averaging"
            )
        self.needs_optimizer = True


def _one_or_all(items: Sequence[Any]) -> Any:
    return list(items) if len(items) > 1 else next(iter(items), None)
