"""What follows a loop's last step. The run's result is the model as the lead's code leaves it.

The last checkpoint stays the state at the end of the loop, so that a longer run can go on from it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from rainband.errors import ModelError
from rainband.trainer.code.breaks import is_breaking
from rainband.trainer.driver import Driver
from rainband.trainer.model.result import Fingerprint, Result, copy_for_export
from rainband.trainer.model.signs import data_of
from rainband.trainer.setup import Setup

RESHAPED = "final_state_dict.pt"
"""In `run.files`, for a model that is left with other tensors than it was built with."""


class NoResult(BaseException):
    """Skips the code after a loop, which would take a paused or stale model for the result."""


class Ending:
    def __init__(self, driver: Driver, setup: Setup) -> None:
        self._driver, self._setup, self._model = driver, setup, driver.replica.module
        self._has_result: bool | None = None
        self._trained: Fingerprint | None = None
        """Of the model that the code after the loop began with."""
        self._is_broken_off = self._is_exported = False
        self._deferred: BaseException | None = None
        """What ending the training at a `break` has raised, which a closing generator cannot."""

    @contextmanager
    def around_loop(self, drop_batch: Callable[[], None]) -> Iterator[None]:
        """For the generator that the user's loop goes through. A `break` ends it as `stop` does."""
        if self._is_broken_off:
            raise ModelError(
                "a loop began after a `break` out of the run's loop, which has ended the training; "
                "write one loop for all epochs, and read run.epoch in it"
            )
        try:
            yield
        except GeneratorExit:
            if is_breaking():
                self._is_broken_off = True
                try:
                    drop_batch()
                    self.after_loop()
                except BaseException as error:
                    self._deferred = error
            raise
        self.after_loop()

    def after_loop(self) -> None:
        """It has had its last step, or has stopped the run. The user's code may go on."""
        if not self._driver.is_done:
            self._driver.stop_run()
        if self._setup.own_loop and not self._take_result():
            raise NoResult
        if not self._is_exported:
            self._export()
        if self._setup.own_loop and not self._trained:
            self._trained = Fingerprint(self._model)  # only now, as `export` may change the model

    def after_code(self) -> Result | None:
        """All of the user's code has run. Gives the lead's model, if that code has changed it."""
        if self._deferred:
            raise self._deferred
        if not self._driver.is_done:
            self._end_unfinished_loop()
        if not (trained := self._trained):
            return None
        left = Fingerprint(self._model)
        is_reshaped = left.shapes != trained.shapes
        if not ((is_reshaped or left.digests != trained.digests) and self._driver.is_lead()):
            return None
        if is_reshaped:
            self._save_reshaped()
            return None
        tensors, metadata = copy_for_export(self._model)
        scores = self._driver.evaluator.score_as_left()
        self._export()
        return Result(tensors, metadata, scores)

    def _end_unfinished_loop(self) -> None:
        """The code still holds the iterator that it has left, so nothing told us when it did."""
        state = self._model.state_dict()
        left = {name: data_of(tensor).to("cpu", copy=True) for name, tensor in state.items()}
        self._driver.stop_run()
        if not self._take_result():
            raise NoResult
        trained = Fingerprint(self._model)
        self._model.load_state_dict(left)
        if Fingerprint(self._model).digests == trained.digests:
            self._export()
        else:
            self._trained = trained

    def _take_result(self) -> bool:
        if self._has_result is None:
            self._has_result = self._driver.take_result()
            self._driver.replica.tables.look_up = lambda *_: None  # they are whole, and the code's
        return self._has_result

    def _export(self) -> None:
        self._is_exported = True
        if (export := self._setup.export) and self._driver.is_lead() and self._take_result():
            export(self._model, self._driver.files())

    def _save_reshaped(self) -> None:
        """Merged, pruned or quantized, it no longer loads into the model that the code builds."""
        torch.save(self._model.state_dict(), self._driver.files() / RESHAPED)
        print(
            "the code after the loop gave the model other tensors than it was built with, so that "
            f"model is in files/{RESHAPED}, and model.safetensors has the trained one",
            flush=True,
        )
