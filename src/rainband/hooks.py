"""What the user's own code sees of a run: `prepare`, the `run` object, and hooks."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, SupportsFloat

if TYPE_CHECKING:
    import torch


class Step(Protocol):
    """One of `run.steps()`. Iterating over it gives this worker's batches: none, one or several.

    After the last, each parameter's `grad` is the mean over all workers' batches. It is None if no
    batch reached the parameter, or if the step was not finite. In a replica mode, a step is one
    batch of this worker's own.
    """

    @property
    def index(self) -> int:
        """From 0. It jumps when this worker has taken on the run's state from a checkpoint."""

    @property
    def epoch(self) -> int: ...

    @property
    def loss(self) -> float:
        """The mean over all of the step's batches, once they are done; NaN until then."""

    def __iter__(self) -> Iterator[Any]: ...

    def backward(self, loss: "torch.Tensor", weight: SupportsFloat | None = None) -> None:
        """Once for each batch, in place of `loss.backward()`."""


class Epoch(Protocol):
    """One of `run.epochs()`. Iterating over it gives its steps.

    It is also the `int` that `range(epochs)` would have given, so the loop may compute with it.
    """

    @property
    def index(self) -> int:
        """From 0."""

    def __iter__(self) -> Iterator[Step]: ...

    def __len__(self) -> int: ...

    def __index__(self) -> int: ...


class TrainingRun(Protocol):
    """What `rainband.prepare` gives, the argument of `train_loop`, and a hook's `self.run`."""

    @property
    def name(self) -> str: ...

    @property
    def id(self) -> str: ...

    @property
    def is_lead(self) -> bool:
        """True on one live worker at a time, for effects that should happen once."""

    @property
    def files(self) -> Path:
        """A folder. What the lead writes there comes back with the run's results."""

    @property
    def model(self) -> "torch.nn.Module": ...

    @property
    def device(self) -> "torch.device": ...

    @property
    def params(self) -> Mapping[str, Any]: ...

    @property
    def step_index(self) -> int:
        """The step that the latest batch belongs to, from 0."""

    @property
    def epoch(self) -> int:
        """The epoch that the latest batch belongs to, from 0."""

    @property
    def steps_per_epoch(self) -> int: ...

    @property
    def total_steps(self) -> int: ...

    def batches(self) -> Iterator[Any]:
        """Whatever this worker is given, across all epochs. Leaving it early stops the run."""

    def step(self, loss: SupportsFloat, weight: SupportsFloat | None = None) -> None:
        """Once for each batch: applies the gradients that are on the model, and clears them."""

    def steps(self) -> Iterator[Step]:
        """Every step of the run, for a loop that steps the optimizer itself."""

    def epochs(self) -> Iterator[Epoch]:
        """The same steps, an epoch at a time. The code around an epoch's runs on every worker."""

    def evaluate(self) -> dict[str, float]:
        """Between steps: the metrics of `eval_data`, for the model as it is now.

        The workers share its batches, and each gets the same numbers. A replica evaluates itself.
        """

    def stop(self) -> None:
        """Ends the run after this step. Unlike `break`, it leaves the loop with the result."""

    def keep(self, **objects: Any) -> None:
        """Has their state checkpointed, and handed to workers that join, with the model's.

        Each has `state_dict` and `load_state_dict`, or is a dict. What a script or a `train_loop`
        holds in its variables is kept without this.
        """

    @property
    def optimizer(self) -> Any:
        """The one from `build_optimizer` or the spec, or a list if there are several."""

    @property
    def scheduler(self) -> Any:
        """Likewise from `build_scheduler`, or None."""

    def log(self, **values: SupportsFloat) -> None:
        """Records numbers at the latest batch's step. Several workers' are averaged."""


def prepare(
    model: "torch.nn.Module",
    train_data: Any = None,
    eval_data: Any = None,
    collate: Callable[[list[Any]], Any] | None = None,
    keep: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> TrainingRun:
    """Gives the run, whose `steps()` take the place of the script's loop over its data.

    The data are map-style datasets or DataLoaders. The script's variables are saved with the run,
    and so is whatever `keep` names. `keywords` are spec keys, which the spec and flags override; or
    they are a model file's `compute_loss`, `compute_metrics`, `predict`, `score`, `export`,
    `build_sampler` and `averaged_buffers`.

    A script that draws its own batches leaves out `train_data`, and gives `max_steps`. Each step
    then yields the numbers of its batches, from 0, with the random generators seeded for each.

    Under `rainband train --script`, the script runs on every worker. Under plain `python`, it
    trains in this process, with no services.
    """
    from rainband.trainer.prepare import running_script  # not before, since it imports torch

    data = {"train_data": train_data, "eval_data": eval_data}
    return running_script().prepare(model, data, keep or {}, {"collate": collate, **keywords})


_log_to: list[Callable[..., None]] = []


def log(**values: SupportsFloat) -> None:
    """Records numbers at the script's latest step, for its curves and for a sweep's goal.

    Under `--torchrun`, rank 0's count. After `prepare`, it is the same as `run.log`. Anywhere else,
    as under torchrun itself, it does nothing.
    """
    for record in _log_to:
        record(**values)


def send_logs_to(record: Callable[..., None] | None) -> None:
    """For Rainband's own use."""
    _log_to[:] = [record] if record else []


class Hook:
    """Code that runs on each worker around the training loop. Override what you need.

    What `after_step` and `after_eval` change in the hook, the model or the file's globals is saved
    with the run, and reaches a worker that joins. A hook may see a batch more than once, and what
    it gathers from batches stays with each worker.
    """

    run: TrainingRun
    """Set before the first call."""

    def before_batch(self, batch: Any, model: "torch.nn.Module") -> Any:
        """May return a batch to use in its place."""

    def after_batch(self, batch: Any, model: "torch.nn.Module") -> None:
        """The gradients are on the model, and not yet clipped or applied."""

    def after_step(self, model: "torch.nn.Module") -> None:
        """On every worker, once a step, after the optimizer. In a replica, after each batch."""

    def after_exchange(self, model: "torch.nn.Module") -> None:
        """This worker has made a push, and has pulled if its mode does so then."""

    def after_eval(self, metrics: Mapping[str, float], step: int) -> None:
        """The run has finished an evaluation, whichever workers computed it."""
