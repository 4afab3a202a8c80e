"""Sorts a module's hooks and callbacks into those that are called, idle or refused."""

import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from types import MethodType
from typing import Any

from rainband.trainer.frameworks.skipping import Skips
from rainband.trainer.frameworks.supplying import overridden

PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")

AT_THE_START = ("prepare_data", "setup", "configure_model", "on_fit_start", "on_train_start")
OF_THE_BATCH = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
OF_TRAINING = ("on_train_batch_start", "on_before_backward")
BEFORE_THE_STEP = (
    *("on_before_zero_grad", "on_after_backward", "on_before_optimizer_step"),
    "configure_gradient_clipping",
)
AFTER_THE_STEP = ("on_train_batch_end", "optimizer_zero_grad")
OF_EPOCHS = ("on_train_epoch_start", "on_train_epoch_end", "on_train_end", "on_fit_end")
OF_VALIDATION = ("on_validation_batch_start", "on_validation_batch_end")
AROUND_VALIDATION = (
    *("on_validation_model_eval", "on_validation_start", "on_validation_epoch_start"),
    *("on_validation_epoch_end", "on_validation_end"),
)
OF_CHECKPOINTS = ("on_save_checkpoint", "on_load_checkpoint")
ON_EVERY_WORKER = BEFORE_THE_STEP + AFTER_THE_STEP + OF_EPOCHS + AROUND_VALIDATION + OF_CHECKPOINTS
_CALLED = {*AT_THE_START, *OF_THE_BATCH, *OF_TRAINING, *OF_VALIDATION, *ON_EVERY_WORKER}
_READ_BY_THE_ADAPTER = {
    *("training_step", "validation_step", "configure_optimizers", "lr_scheduler_step"),
    "configure_callbacks",
}
_HOOK = re.compile(
    r"on_\w+|configure_\w+|\w+_(step|dataloader)|setup|teardown|prepare_data|backward"
    r"|optimizer_zero_grad|transfer_batch_to_device"
)
"""Lightning's loop calls these. Its other methods are for the user's own code to call."""
_IDLE = re.compile(
    r"(on_)?(test|predict)_\w+|\w+_dataloader|teardown|on_exception|on_sanity_check_\w+"
    r"|on_validation_model_(train|zero_grad)"
)
"""They are not part of a fit that is given its loaders, or cannot change its weights."""
_REPORTING = {
    *("ModelCheckpoint", "OnExceptionCheckpoint", "BasePredictionWriter", "LearningRateMonitor"),
    *("DeviceStatsMonitor", "ThroughputMonitor", "ModelSummary", "ProgressBar"),
}
"""Lightning's callbacks that only report, with their subclasses."""
_INSTEAD = {
    "backward": "write it as train_loop(run)",
    "optimizer_step": "write it as train_loop(run), or a warm-up as a scheduler",
}


class Hooks:
    """Those that the user has written, in the module and in callbacks of their own."""

    def __init__(self, model: Any, skips: Skips) -> None:
        self._skips, self._kind = skips, type(model).__name__
        self.of_module = _hooks_of(model)
        for name in sorted(self.of_module.keys() - _READ_BY_THE_ADAPTER):
            if not skips.has(name) and name not in _CALLED and not _IDLE.fullmatch(name):
                instead = _INSTEAD.get(name, "move its code to another hook")
                skips.require(name, f"the run cannot call {self._kind}.{name} ({instead})")
        self._skipped = (self.of_module.keys() - _READ_BY_THE_ADAPTER) & set(skips.names)
        for name in self._skipped:
            del self.of_module[name]
        self.callbacks: list[tuple[Any, dict[str, Any]]] = []
        """Each with its hooks."""
        self.early_stopping: list[Any] = []

    def leave_out_skipped(self, model: Any) -> None:
        """Lightning's own methods take their places."""
        theirs = lightning_of(model).LightningModule
        for name in self._skipped:
            setattr(model, name, MethodType(getattr(theirs, name), model))

    def read_callbacks(self, model: Any) -> None:
        given = None if self._is_skipped("configure_callbacks") else model.configure_callbacks()
        for callback in given if isinstance(given, list | tuple) else [given] if given else []:
            kind, base = type(callback), _of_lightning(type(callback))
            name, hooks = kind.__name__, _hooks_of(callback)
            if self._skips.has(name) or _REPORTING & {each.__name__ for each in base.__mro__}:
                continue
            hooks = {key: hook for key, hook in hooks.items() if not self._skips.has(key)}
            unknown = [key for key in hooks if key not in _CALLED and not _IDLE.fullmatch(key)]
            if kind is base and name == "EarlyStopping":
                self.early_stopping.append(callback)
            elif base.__name__ != "Callback" or unknown:
                fault = f"the run cannot call the callback {name} (move its work to a hook)"
                self._skips.require(name, fault)
            else:
                self.callbacks.append((callback, hooks))

    def among(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.functions([name])]

    def functions(self, names: Iterable[str]) -> list[Callable[..., Any]]:
        tables = [self.of_module, *(hooks for _, hooks in self.callbacks)]
        return [hooks[name] for name in names for hooks in tables if name in hooks]

    def require(self, names: Iterable[str], why: str) -> None:
        """The run cannot call these after all."""
        for name in self.among(names):
            self._skips.require(name, f"the run cannot call {name} {why}")

    def call(self, model: Any, name: str, *arguments: object) -> Any:
        """The callbacks come first, as they do in Lightning."""
        for callback, hooks in self.callbacks:
            if name in hooks:
                with_fitting(getattr(callback, name), model.trainer, model, *arguments)
        return with_fitting(getattr(model, name), *arguments) if name in self.of_module else None

    def _is_skipped(self, name: str) -> bool:
        return name in self.of_module and self._skips.has(name)


def with_fitting(method: Any, *arguments: object) -> Any:
    """Lightning lets a method leave out the last of them."""
    if not inspect.ismethod(method):
        return method(*arguments)
    return method(*arguments[: _most_arguments(method.__func__) - 1])


def lightning_of(model: object) -> Any:
    """The package, under whichever of its names the user has imported it. None for other models."""
    bases = (kind for kind in type(model).__mro__ if kind.__name__ == "LightningModule")
    modules = (kind.__module__ for kind in bases if kind.__module__.startswith(PACKAGES))
    return next((sys.modules[module.partition(".core")[0]] for module in modules), None)


def check_data_modules(model: object, folder: Path, skips: Skips) -> None:
    """The run is given a data module's loaders, and never sees the module itself."""
    names = vars(sys.modules.get(type(model).__module__, inspect)).values()
    in_sight = {id(each if isinstance(each, type) else type(each)) for each in names}
    for kind in _subclasses(lightning_of(model).LightningDataModule):
        for name in (name for name in OF_THE_BATCH if name in vars(kind)):
            file = Path(inspect.unwrap(getattr(kind, name)).__code__.co_filename)
            if id(kind) in in_sight or file.is_relative_to(folder):
                hook = f"{kind.__name__}.{name}"
                skips.require(hook, f"the run cannot call {hook} (move it to the LightningModule)")


def _hooks_of(instance: object) -> dict[str, Any]:
    return {k: v for k, v in overridden(instance, PACKAGES).items() if _HOOK.fullmatch(k)}


def _of_lightning(kind: type) -> type:
    """The nearest of its classes that is Lightning's own."""
    return next(each for each in kind.__mro__ if each.__module__.partition(".")[0] in PACKAGES)


def _subclasses(kind: type) -> Iterator[type]:
    each: type
    for each in kind.__subclasses__():
        yield each
        yield from _subclasses(each)


@cache
def _most_arguments(function: Callable[..., Any]) -> int:
    kinds = [each.kind for each in inspect.signature(function).parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return sys.maxsize
    return sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds)
