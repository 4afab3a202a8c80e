"""Which parameters are sparse embedding tables, and which optimizers can train them."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import nn
from torch.optim import SGD, Adagrad, Optimizer, SparseAdam

from rainband.errors import ModelError
from rainband.tensors.optimizers import GroupValues

_ADVICE = (
    "give it plain SGD, Adagrad or SparseAdam, beside a dense optimizer for the rest: "
    "build_optimizer may return a list"
)


def find_tables(model: nn.Module) -> dict[int, str]:
    """The names of the trained tables, by their `id`. One that a dense layer shares is dense."""
    users = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    tables = {}
    for name, module in model.named_modules():
        sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        if sparse and isinstance(weight := module.weight, nn.Parameter) and weight.requires_grad:
            users[id(weight)] -= 1
            tables[id(weight)] = f"{name}.weight".lstrip(".")
            if module.max_norm is not None or weight.dtype not in (torch.float32, torch.float64):
                raise ModelError(f"{name} has sparse=True, which needs float32 and no max_norm")
    return {key: name for key, name in tables.items() if not users[key]}


def sparse_counterpart(name: str, values: GroupValues) -> tuple[str, GroupValues]:
    """The optimizer for the tables, where the spec's solver gives that for the rest."""
    if name in ("Adam", "AdamW") and not values["weight_decay"]:
        return "SparseAdam", {key: values[key] for key in ("lr", "betas", "eps")}
    return name, values


def check_tables(optimizers: Sequence[Optimizer], tables: dict[int, str]) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for name in (tables[id(p)] for p in group["params"] if id(p) in tables):
                # These move every row at every step, which is what a sparse table avoids.
                faults = [key for key in ("momentum", "weight_decay", "fused") if group.get(key)]
                if type(optimizer) not in (SGD, Adagrad, SparseAdam):
                    faults.append(type(optimizer).__name__)
                if faults:
                    raise ModelError(f"{name} is sparse and cannot have {faults[0]}; {_ADVICE}")
