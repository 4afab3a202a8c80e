"""The functions that the user may give, and the arguments that each must take."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from rainband.errors import ModelError

ARGUMENTS: dict[str, tuple[str, ...]] = {
    "build_model": (),
    "train_data": (),
    "eval_data": (),
    "collate": ("samples",),
    "build_sampler": ("dataset", "epoch"),
    "compute_loss": ("model", "batch"),
    "compute_metrics": ("model", "batch"),
    "predict": ("model", "batch"),
    "score": ("outputs",),
    "build_optimizer": ("model",),
    "build_scheduler": ("optimizer",),
    "build_hooks": (),
    "train_loop": ("run",),
    "export": ("model", "folder"),
    "averaged_buffers": ("model",),
    "build_trainer": (),
}


def usage(name: str) -> str:
    return f"{name}({', '.join(ARGUMENTS[name])})"


def fault_of(name: str, function: object) -> str:
    """Why it cannot be our function of that name. Empty if it can."""
    if not callable(function) or isinstance(function, nn.Module):
        return f"{name} is a {type(function).__name__}; it must be a function, {usage(name)}"
    extras = ("total_steps", "params") if name == "build_scheduler" else ("params",)
    try:
        signature = inspect.signature(function)
        signature.bind(*ARGUMENTS[name], **dict.fromkeys(signature.parameters.keys() & extras))
    except (TypeError, ValueError) as error:
        return (
            f"{name} cannot be called as {usage(name)}: {error}; "
            f"the only argument that it may add is {' or '.join(extras)}"
        )
    return ""


def for_recipe(
    file: str, given: Mapping[str, Any], params: Mapping[str, Any], advice: str = ""
) -> dict[str, Any]:
    """The functions as a `Recipe` holds them, by name. `advice` ends an error's message."""
    functions: dict[str, Any] = {}
    for name, function in given.items():
        if function is None:
            continue
        if fault := fault_of(name, function):
            raise ModelError(f"{file}: {fault}{advice}")
        takes_params = "params" in inspect.signature(function).parameters
        functions[name] = partial(function, params=params) if takes_params else function
    if "build_scheduler" in functions:
        functions["build_scheduler"] = partial(_build_scheduler, functions["build_scheduler"])
    return functions


def _build_scheduler(build: Callable[..., object], optimizer: Optimizer, steps: int) -> object:
    if "total_steps" in inspect.signature(build).parameters:
        return build(optimizer, total_steps=steps)
    return build(optimizer)
