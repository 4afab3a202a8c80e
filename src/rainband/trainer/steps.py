"""The loops that step their own optimizer: `run.steps()`, and `run.epochs()` around the same."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

from rainband.errors import ModelError
from rainband.trainer.batch_feed import BatchFeed
from rainband.trainer.code.refusal import refusal
from rainband.trainer.driver import Driver
from rainband.trainer.keeping import Keeping
from rainband.trainer.optim.schedule_length import LengthWatch
from rainband.trainer.own_steps import OwnSteps
from rainband.trainer.scaling import Scaling
from rainband.trainer.seat import Dismissed
from rainband.trainer.setup import Setup
from rainband.trainer.variables.counters import Counters
from rainband.trainer.variables.encoding import EpochNumber

Serve = Callable[[Callable[[], Any]], Iterator[Any]]
"""Gives the micro-batches of the batches that its argument takes."""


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

    def __reduce__(self) -> tuple[Any, ...]:
        """What travels of it, for the code after the loop."""
        return SimpleNamespace, (), {"index": self.index, "epoch": self.epoch, "loss": self.loss}


class LoopEpoch(EpochNumber):
    """`rainband.hooks.Epoch` documents it."""

    steps: Callable[[], Iterator[LoopStep]]
    length: int
    has_begun = is_over = False

    def __iter__(self) -> Iterator[LoopStep]:
        return self.steps()

    def __len__(self) -> int:
        return self.length


class StepLoop:
    def __init__(
        self,
        driver: Driver,
        setup: Setup,
        feed: BatchFeed,
        keeping: Keeping,
        scaling: Scaling,
        serve: Serve,
    ) -> None:
        self._driver, self._plan, self._feed, self._serve = driver, setup.plan, feed, serve
        self._keeping, self._travelling, self._scaling = keeping, keeping.travelling, scaling
        self.watch = OwnSteps(setup.plan, driver.replica.trained, keeping)
        self._lengths = LengthWatch(setup.plan, setup.recipe.keys.get("epochs"))
        self._checks: list[Callable[[], None]] = []
        """Of the counts that have skipped ahead, for when the next loop inside begins."""

    def steps(self, goes_on: Callable[[], bool], first: int = 0) -> Iterator[LoopStep]:
        """`first` is the one that a worker begins with unless it has joined later."""
        driver, watch, epoch = self._driver, self.watch, self._travelling.epoch
        while goes_on() and driver.begin_step():
            if self._travelling.epoch != epoch:  # it has had to load a state from another epoch
                raise Dismissed
            self._skip_ahead(driver.step - first, "its steps")
            first = driver.step + 1
            self._keeping.note_step(driver.step)
            self._scaling.begin_step()
            watch.before_step()
            self._lengths.before_step(self._keeping.objects)
            its_epoch = driver.step // self._plan.steps_per_epoch
            yield (step := LoopStep(driver, self._feed, its_epoch, self._batches()))
            if not step.is_over:
                raise refusal(
                    f"the loop went on before the batches of step {step.index} had ended; "
                    "every worker must go through `for batch in step` to its end"
                )
            watch.after_step()
            self._lengths.after_step()
            driver.end_step()

    def epochs(
        self, goes_on: Callable[[], bool], after_loop: Callable[[], None]
    ) -> Iterator[LoopEpoch]:
        """If the run ends within an epoch, `after_loop` comes before the code that ends that."""
        driver, plan, expected = self._driver, self._plan, 0
        while goes_on() and not driver.is_done:
            has_step = driver.await_step()
            index = self._travelling.epoch  # of a state from the middle of one
            if index is None and not has_step:
                return
            index = driver.upcoming_step() // plan.steps_per_epoch if index is None else index
            self._skip_ahead(index - expected, "run.epochs()")
            epoch, expected = LoopEpoch(index), index + 1
            epoch.steps = partial(self._steps_of, epoch, goes_on, after_loop)
            epoch.length = min(
                plan.steps_per_epoch, plan.total_steps - index * plan.steps_per_epoch
            )
            driver.between_epochs(index)
            yield epoch
            if goes_on() and not epoch.is_over:
                raise refusal(
                    f"the loop went on before the steps of epoch {index} had ended; every worker "
                    "must go through `for step in epoch` to its end, or else call run.stop()"
                )
            if epoch.is_over and not driver.is_done:
                driver.between_epochs(index)

    def _steps_of(
        self, epoch: LoopEpoch, goes_on: Callable[[], bool], after_loop: Callable[[], None]
    ) -> Iterator[LoopStep]:
        driver, length = self._driver, self._plan.steps_per_epoch
        if epoch.has_begun:
            raise ModelError(f"the loop went through epoch {epoch} twice; give epochs=N to the run")
        epoch.has_begun = True
        self._check_skips()
        driver.between_epochs(epoch, is_loaded_again=self._travelling.enter_epoch(int(epoch)))

        def has_more() -> bool:
            """Where the workers step, the epoch's last code is to run before any checkpoint."""
            is_known = self._plan.mode.workers_step or driver.await_step()
            return not is_known or driver.upcoming_step() < (epoch + 1) * length

        yield from self.steps(lambda: goes_on() and has_more(), epoch * length)
        if driver.is_done or has_more():
            after_loop()
        epoch.is_over = True
        self._travelling.leave_epoch()

    def _batches(self) -> Iterator[Any]:
        self._check_skips()
        self.watch.before_batches()
        for batch in self._serve(self._driver.next_batch):
            yield batch
            if self._plan.mode.workers_step and not self._feed.is_open:
                self.watch.after_batch()
        self.watch.after_batches()

    def _skip_ahead(self, count: int, loop: str) -> None:
        """So that `enumerate` counts those that other workers went through."""
        if count and self._plan.mode.workers_step:
            counters = Counters(self._keeping.variables.anatomy.code, trusts_generators=True)
            counters.check(loop)
            counters.shift(count)
            self._checks.append(partial(counters.check_within, loop))

    def _check_skips(self) -> None:
        while self._checks:
            self._checks.pop()()
