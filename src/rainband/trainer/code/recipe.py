"""The parts of a run that come from the user's code, in whichever form that was written."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from rainband.errors import ModelError
from rainband.hooks import Hook
from rainband.text import encodable

BatchFunction = Callable[[nn.Module, Any], Any]
"""It takes the model and a batch."""


@dataclass(slots=True, eq=False)
class Recipe:
    """A model file, `rainband.prepare` or a framework's adapter fills it, and a trainer reads it.

    docs/model-file.md describes the functions. Their arguments have been checked; what they return
    is for the caller to check. None stands for the default.
    """

    path: Path
    """Of the model file or the script."""
    build_model: Callable[[], object]
    train_data: Callable[[], object]
    eval_data: Callable[[], object] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    build_sampler: Callable[[Any, int], object] | None = None
    compute_loss: BatchFunction | None = None
    compute_metrics: BatchFunction | None = None
    predict: BatchFunction | None = None
    score: Callable[[Any], object] | None = None
    build_optimizer: Callable[[nn.Module], object] | None = None
    build_scheduler: Callable[[Optimizer, int], Any] | None = None
    """It takes an optimizer and the run's total steps."""
    build_hooks: Callable[[], object] | None = None
    train_loop: Callable[[Any], object] | None = None
    export: Callable[[nn.Module, Path], object] | None = None
    averaged_buffers: Callable[[nn.Module], object] | None = None
    keys: dict[str, Any] = field(default_factory=dict)
    """Dotted spec keys that the code gives. The spec's own go before them."""

    is_script: bool = False
    kept: dict[str, object] = field(default_factory=dict)
    """What a script has given to `prepare` to keep, and its optimizers and schedulers."""

    on_data: Callable[[Any], None] | None = None
    """Gives a framework the run's `Batches` once they are open, so that it can fill in the rest."""
    framework_hooks: Callable[[], list[Hook]] = list
    """It is called once the model has its device and its optimizer. They go before the user's."""
    tell_epoch: Callable[[Any, int], None] | None = None
    """It is given the training dataset and the epoch, before each batch is loaded."""
    padding: int | None = None
    """Fills out the narrower of `predict`'s rows, where a framework's batches differ in width."""

    sources: dict[str, str] = field(default_factory=dict)
    """For the run's first lines: by the name of a function, what a framework has put there."""
    schedule: str = ""
    """In words, where the scheduler's class would not say it."""
    remarks: list[str] = field(default_factory=list)
    """For the run's first lines."""
    _printed: set[str] = field(default_factory=set, init=False)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def has_own_loop(self) -> bool:
        return self.is_script or self.train_loop is not None

    def source_of(self, function: str) -> str:
        return self.sources.get(function, function)

    def print_once(self, text: str) -> None:
        """For what is found only during training. It comes among what the code itself prints."""
        if text not in self._printed:
            self._printed.add(text)
            print(encodable(text), flush=True)

    def wrong(self, function: str, value: object, wanted: str) -> ModelError:
        shape = getattr(value, "shape", None)
        found = type(value).__name__ + ("" if shape is None else f" of shape {tuple(shape)}")
        return ModelError(f"{self.name}: {function} returned {found}; it must return {wanted}")
