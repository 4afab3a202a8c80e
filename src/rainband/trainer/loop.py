"""The `run` object that a training loop is written on, and the built-in loop."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, SupportsFloat

import torch
from torch import nn

from rainband.errors import ModelError
from rainband.text import encodable
from rainband.trainer.batch_feed import BatchFeed, one_number
from rainband.trainer.data.batches import MicroBatches
from rainband.trainer.driver import Driver
from rainband.trainer.ending import Ending
from rainband.trainer.model.result import Result
from rainband.trainer.optim.schedule_length import LengthWatch, hold_at_its_end
from rainband.trainer.own_steps import OwnSteps, check_no_scaler
from rainband.trainer.setup import Setup


class LoopRun:
    """`rainband.hooks.TrainingRun` documents what the user's code may use of it."""

    def __init__(self, driver: Driver, setup: Setup, name: str, id_: str) -> None:
        self.name, self.id = name, id_
        self._driver, self._setup, self._replica = driver, setup, driver.replica
        self._solver, self._plan = setup.solver, setup.plan
        self._feed, self._ending = BatchFeed(driver, setup), Ending(driver, setup)
        self._optimizers = list(self._solver.optimizers)
        self.kept = [*self._optimizers, *self._solver.schedulers]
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
        return self._driver.is_lead()

    @property
    def files(self) -> Path:
        return self._driver.files()

    def keep(self, **objects: Any) -> None:
        self._need_optimizer("run.keep")
        trained, inventory = set(map(id, self._replica.trained)), self._replica.inventory
        for name, kept in objects.items():
            groups = kept.param_groups if isinstance(kept, torch.optim.Optimizer) else ()
            if any(p.requires_grad and id(p) not in trained for g in groups for p in g["params"]):
                raise ModelError(
                    f"{name} has a parameter that the run does not train, whose gradient would not "
                    "be averaged; make it part of the model, with requires_grad from the start"
                )
            if groups and kept not in self._solver.optimizers:
                self._driver.stepper.give_way(name, kept)
            listed = {id(p) for g in groups for p in g["params"]}
            inventory.dormant |= {k: v for k, v in inventory.frozen.items() if id(v) in listed}
            check_no_scaler(name, kept)
            hold_at_its_end(kept)
            self._replica.kept.add(name, kept)
            if not any(each is kept for each in self.kept):
                self.kept.append(kept)

    def steps(self) -> Iterator["LoopStep"]:
        self._need_optimizer("run.steps()")
        driver = self._driver
        if driver.loop_steps:
            raise ModelError(
                "run.steps() was called twice, but it goes through all epochs at once; remove the "
                "loop around it, and read step.epoch"
            )
        self._begin(may_change=self._plan.mode.workers_step)
        driver.leave_steps_to_loop()
        watch = OwnSteps(self._replica.trained, self.kept)
        lengths = LengthWatch(self._plan, self._setup.recipe.keys.get("epochs"))
        with self._ending.around_loop(self._feed.abandon), watch.watching():
            while not self._is_stopping and driver.begin_step():
                step = LoopStep(driver, self._feed, self.epoch, self._batches_of_step(watch))
                watch.before_step()
                lengths.before_step(self.kept)
                yield step
                if not step.is_over:
                    raise ModelError(
                        f"the loop went on before the batches of step {step.index} had ended; "
                        "every worker must go through `for batch in step` to its end"
                    )
                watch.after_step()
                lengths.after_step()
                driver.end_step()

    def batches(self) -> Iterator[Any]:
        """The batches of one step after another, with the driver stepping the optimizer."""
        if self._driver.stepper.loops_own:
            raise ModelError(
                "run.batches() would never step the optimizer that the loop keeps; write the loop "
                "on run.steps()"
            )
        self._begin(may_change=not self._setup.own_loop)
        with self._ending.around_loop(self._feed.abandon):
            for batch in self._feed.serve(self._next_of_any_step):
                yield batch
                for parameter in self._replica.inventory.unoptimized:
                    parameter.grad = None  # only now, as that optimizer may step after `run.step`

    def step(self, loss: SupportsFloat, weight: SupportsFloat | None = None) -> None:
        self._feed.take(loss, weight)

    def stop(self) -> None:
        self._is_stopping = True

    def log(self, **values: SupportsFloat) -> None:
        self._driver.note({encodable(k): one_number(k, value) for k, value in values.items()})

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
            raise ModelError(
                f"{who} changed {name} before its first batch, which a worker that joins later "
                f"would do again; make the change {where}"
            )

    def _batches_of_step(self, watch: OwnSteps) -> Iterator[Any]:
        watch.before_batches()
        for batch in self._feed.serve(self._driver.next_batch):
            yield batch
            if self._plan.mode.workers_step and not self._feed.is_open:
                watch.after_batch()
        watch.after_batches()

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


class LoopStep:
    """`rainband.hooks.Step` documents it."""

    def __init__(self, driver: Driver, feed: BatchFeed, epoch: int, batches: Iterator[Any]) -> None:
        self._driver, self._batches = driver, batches
        self.index, self.epoch, self.backward = driver.step, epoch, feed.backward
        self.loss, self.is_over = math.nan, False

    def __iter__(self) -> Iterator[Any]:
        for batch in self._batches:  # noqa: UP028 (`yield from` would close them at a `break`)
            yield batch
        if not self.is_over:
            self.loss, self.is_over = self._driver.loss, True


def _one_or_all(items: Sequence[Any]) -> Any:
    return list(items) if len(items) > 1 else next(iter(items), None)
