"""What a model file's own code sees of a run: the `run` object, and hooks."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol, SupportsFloat

if TYPE_CHECKING:
    import torch


class TrainingRun(Protocol):
    """The argument of `train_loop`, and a hook's `self.run`."""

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
    def total_steps(self) -> int: ...

    def batches(self) -> Iterator[Any]:
        """Whatever this worker is given, across all epochs. Leaving it early stops the run."""

    def step(self, loss: SupportsFloat, weight: SupportsFloat | None = None) -> None:
        """Once for each batch: applies the gradients that are on the model, and clears them."""

    def log(self, **values: SupportsFloat) -> None:
        """Records numbers at the latest batch's step. Several workers' are averaged."""


class Hook:
    """Code that runs on each worker around the training loop. Override what you need.

    A hook may see a batch more than once, and its own state is not saved.
    """

    run: TrainingRun
    """Set before the first call."""

    def before_batch(self, batch: Any, model: "torch.nn.Module") -> Any:
        """May return a batch to use in its place."""

    def after_batch(self, batch: Any, model: "torch.nn.Module") -> None:
        """The gradients are on the model, and not yet clipped or applied."""

    def after_exchange(self, model: "torch.nn.Module") -> None:
        """This worker has made a push, and has pulled if its mode does so then."""

    def after_eval(self, metrics: Mapping[str, float], step: int) -> None:
        """The run has finished an evaluation, whichever workers computed it."""
