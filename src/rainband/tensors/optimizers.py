"""PyTorch optimizers built from a description, fused where PyTorch has a fused kernel."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

ELEMENT_WISE = frozenset(
    {"SGD", "Adam", "AdamW", "Adagrad", "Adadelta", "RMSprop"}
    | {"Adamax", "NAdam", "RAdam", "ASGD", "Rprop", "SparseAdam"}
)
"""Those that give the same result on a slice of a parameter, and so can run on a shard."""

LOCAL_KEYS = frozenset(
    {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
)
"""Of a group. They choose how an optimizer computes, not what, so they never travel."""

GroupValues = dict[str, Any]

_FUSED = {"cpu": {"SGD", "Adam", "AdamW", "Adagrad"}, "cuda": {"SGD", "Adam", "AdamW"}}


def make_optimizer(
    name: str, groups: Sequence[tuple[list[Tensor], GroupValues]], sparse: bool = False
) -> Optimizer:
    """`sparse` says that some gradients will be, which no fused kernel takes."""
    kind = getattr(torch.optim, name)
    accepted = inspect.signature(kind).parameters
    options = {key: value for key, value in groups[0][1].items() if key in accepted}
    fused = (
        not sparse
        and not any(values.get("dampening") for _, values in groups)
        and all(
            name in _FUSED.get(tensor.device.type, ()) and tensor.element_size() >= 4
            for tensors, _ in groups
            for tensor in tensors
        )
    )
    if fused and name in _FUSED["cpu"]:
        options["fused"] = True
    optimizer: Optimizer = kind(
        [{**values, "params": tensors} for tensors, values in groups], **options
    )
    if fused and name == "SGD":
        optimizer.register_step_pre_hook(_start_momentum_at_zero)
    return optimizer


def _start_momentum_at_zero(optimizer: Optimizer, *_: object) -> None:
    """Fused SGD fails if some parameters have a momentum buffer and others have none yet.

    Without dampening, a buffer of zeros gives the same first step as none.
    """
    for group in optimizer.param_groups:
        if group["momentum"]:
            for tensor in group["params"]:
                if tensor.grad is not None and not optimizer.state[tensor]:
                    optimizer.state[tensor]["momentum_buffer"] = torch.zeros_like(tensor)
