"""What every adapter needs to stand in for a model file's functions."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils._pytree import tree_leaves

from rainband.errors import ModelError
from rainband.hooks import Hook
from rainband.trainer.code.account import account_of
from rainband.trainer.code.model_file import ModelFile
from rainband.trainer.data.batches import in_hand


def supply(file: ModelFile, source: str, **functions: Callable[..., Any] | None) -> None:
    """`source` is for the run's first lines. None hides the file's own function of that name."""
    file.supplied |= functions
    account_of(file).sources |= dict.fromkeys(functions, source)


def add_hooks(file: ModelFile, build: Callable[[], list[Hook]]) -> None:
    """Before the file's own."""
    own = file.optional("build_hooks") or list

    def build_hooks() -> object:
        hooks: object = own()
        return [*build(), *hooks] if isinstance(hooks, list | tuple) else hooks

    file.supplied["build_hooks"] = build_hooks


def rewinding(scheduler: Any) -> Callable[[object], Any]:
    """A `build_scheduler` for one that was made with its optimizer, and cannot be made again."""
    first = deepcopy(scheduler.state_dict())

    def build_scheduler(optimizer: object) -> Any:
        scheduler.load_state_dict(deepcopy(first))
        return scheduler

    return build_scheduler


def follow_plateau(file: ModelFile, scheduler: ReduceLROnPlateau, metric: str) -> None:
    if scheduler.threshold_mode != "rel":
        raise ModelError(f'{file.name}: ReduceLROnPlateau needs the threshold_mode "rel"')
    keys = {key: getattr(scheduler, key) for key in ("factor", "patience", "threshold", "cooldown")}
    keys |= {"direction": scheduler.mode, "metric": metric}
    file.keys |= {f"solver.plateau.{key}": value for key, value in keys.items()}


def overridden(instance: object, packages: Iterable[str]) -> dict[str, Any]:
    """The methods of a framework's classes that the user's have replaced, by name."""
    theirs: set[str] = set()
    own: dict[str, Any] = {}
    for kind in reversed(type(instance).__mro__):
        methods = {k: v for k, v in vars(kind).items() if callable(v) and not k.startswith("__")}
        if kind.__module__.partition(".")[0] in packages:
            theirs |= methods.keys()
        elif not kind.__module__.startswith("torch."):
            own |= methods
    return {name: getattr(type(instance), name) for name in own if name in theirs}


def once_for_a_batch(step: Callable[..., Any]) -> Callable[..., Any]:
    """An evaluation gives several functions a copy of each batch, and one pass answers them all."""
    last: list[Any] = []
    result = None

    def remembering(model: object, batch: object, *more: object) -> Any:
        nonlocal last, result
        now = [model, in_hand.micro_batches, *tree_leaves(batch)]
        if len(now) != len(last) or not all(map(_are_same, now, last)):
            last, result = now, step(model, batch, *more)
        return result

    return remembering


def _are_same(one: object, other: object) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor) and one.layout is torch.strided:
        return torch.equal(one, other)
    return one is other
