"""What every adapter needs to make a recipe's functions of a framework's."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils._pytree import tree_leaves

from rainband.spec import RunSpec
from rainband.trainer.code.in_hand import InHand
from rainband.trainer.code.recipe import Recipe
from rainband.trainer.code.refusal import refusal


def rewinding(scheduler: Any) -> Callable[[object, int], Any]:
    """A `build_scheduler` for one that was made with its optimizer, and cannot be made again."""
    first = deepcopy(scheduler.state_dict())

    def build_scheduler(optimizer: object, total_steps: int) -> Any:
        scheduler.load_state_dict(deepcopy(first))
        return scheduler

    return build_scheduler


def servers_must_step(spec: RunSpec) -> bool:
    """The spec leaves the workers no step around which to call a hook."""
    is_open = "mode.optimizer_on" in spec.mode.undecided
    return spec.mode.sends_gradients and not (spec.mode.workers_step or is_open)


def follow_plateau(recipe: Recipe, scheduler: ReduceLROnPlateau, metric: str) -> None:
    if scheduler.threshold_mode != "rel":
        raise refusal(f'{recipe.name}: ReduceLROnPlateau needs the threshold_mode "rel"')
    keys = {key: getattr(scheduler, key) for key in ("factor", "patience", "threshold", "cooldown")}
    keys |= {"direction": scheduler.mode, "metric": metric}
    recipe.keys |= {f"solver.plateau.{key}": value for key, value in keys.items()}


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
    found = {name: getattr(type(instance), name) for name in own if name in theirs}
    return found | {k: v for k, v in vars(instance).items() if k in theirs and callable(v)}


def once_for_a_batch(step: Callable[..., Any], in_hand: InHand) -> Callable[..., Any]:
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
