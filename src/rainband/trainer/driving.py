"""What the `run` object asks of a driver, which gets it its batches and takes their gradients."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol, runtime_checkable

from rainband.trainer.data.batches import MicroBatches
from rainband.trainer.device.device import Number
from rainband.trainer.model.kept import Kept
from rainband.trainer.optim.stepper import Stepper


class Driving(Protocol):
    step: int
    """The latest one."""
    is_done: bool
    """There is no more work, and the hooks have heard of the last evaluation."""

    def next_batch(self) -> MicroBatches | None:
        """None when there are no more."""

    def expect_backward(self, weight: Number | None, is_final: bool) -> None:
        """The next backward pass is the batch's last, so its gradients may leave during it.

        Unless it `is_final`, the user's code may yet change them, and the weight is a guess.
        """

    def give_up_backward(self) -> None:
        """That pass has raised, so whatever has left during it must not count."""

    def finish_batch(self, loss: Number, weight: Number) -> bool:
        """The batch's gradients are on the parameters. True if that led to a push."""

    def stop_run(self) -> None:
        """Hands in what has been trained, ends the training, and helps with the evaluation."""

    def take_result(self) -> bool:
        """Makes the model the run's result, once `is_done`. False if there is none to be had."""

    def note(self, values: Mapping[str, Number]) -> None: ...

    def is_lead(self) -> bool:
        """Once `is_done`, the others wait here for the lead to end, in case it dies first."""

    def files(self) -> Path: ...


@runtime_checkable
class Stepping(Driving, Protocol):
    """A driver that can leave the optimizer to the user's loop."""

    kept: Kept
    stepper: Stepper

    @property
    def loss(self) -> float:
        """The step's mean, once its batches are done."""

    def leave_steps_to_loop(self) -> None: ...

    def begin_step(self) -> bool:
        """False when there are no more."""

    def batch_of_step(self) -> MicroBatches | None:
        """None once the step's gradient is on the parameters, or the step has been given up."""

    def end_step(self) -> None: ...
