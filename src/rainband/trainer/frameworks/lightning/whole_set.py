"""torchmetrics objects, whose values are of the whole held-out set.

Each worker sees some of its batches. So the arguments of every update travel as `predict`'s rows,
and `score` makes the same updates again on one model.
"""

import json
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rainband.tensors.wire import MAX_OUTPUT_BYTES

_MOST_BYTES = MAX_OUTPUT_BYTES // 16
"""For one metric, which leaves room for several."""
_FIRST = "first"
"""The column that marks each batch's first row."""


class Update(NamedTuple):
    path: str
    arguments: dict[Any, Any]
    """By position or by keyword."""


def metrics_of(model: nn.Module) -> dict[str, Any]:
    """By their paths in the model."""
    kind = sys.modules["torchmetrics"].Metric
    return {path: module for path, module in model.named_modules() if isinstance(module, kind)}


def keep_apart(model: nn.Module) -> None:
    """A collection would update only one of the metrics that have the same state."""
    for module in model.modules():
        if isinstance(module, sys.modules["torchmetrics"].MetricCollection):
            module._enable_compute_groups = module._groups_checked = False


@contextmanager
def recording(metrics: Mapping[str, Any]) -> Iterator[list[Update]]:
    """The updates that the user's code makes. Afterwards the metrics are empty again."""
    updates: list[Update] = []
    depth = 0

    def recorded(path: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*positional: Any, **named: Any) -> Any:
            nonlocal depth
            if not depth:  # `forward` calls `update`, and a wrapper calls the metrics in it
                updates.append(Update(path, {**dict(enumerate(positional)), **named}))
            depth += 1
            try:
                return method(*positional, **named)
            finally:
                depth -= 1

        return call

    with ExitStack() as stack:
        for path, metric in metrics.items():
            stack.callback(metric.reset)
            for name in ("forward", "update"):
                stack.enter_context(
                    patch.object(metric, name, recorded(path, getattr(metric, name)))
                )
        yield updates


def obstacle(update: Update, batches: float) -> str | None:
    """Why the updates of so many batches cannot travel, if they cannot."""
    values = update.arguments.values()
    if not all(isinstance(value, Tensor | int | float) for value in values):
        return "its arguments are not all tensors"
    size = sum(torch.as_tensor(value).nbytes for value in values) * batches
    return "its arguments are too large to gather" if size > _MOST_BYTES else None


def as_rows(updates: list[Update], logged: Mapping[str, str], samples: int) -> dict[str, Any]:
    """`logged` has a metric's path for each name. The columns' names say what they are."""
    first = torch.arange(samples) == 0
    columns: dict[str, Any] = {json.dumps([name, path]): first for name, path in logged.items()}
    for number, (path, arguments) in enumerate(updates):
        for place, value in arguments.items():
            tensor = torch.as_tensor(value).detach()
            values = F.pad(tensor.flatten(), (0, -tensor.numel() % samples))
            shape = torch.tensor([values.numel() // samples, *tensor.shape])
            columns[json.dumps([number, path, place])] = [
                values.view(samples, values.numel() // samples),
                shape.repeat(samples, 1),
            ]
    return columns | {_FIRST: first}


def replay(metrics: Mapping[str, Any], columns: Mapping[str, Any]) -> dict[str, Any]:
    """Makes the updates, and gives the metrics that were logged, by name."""
    starts = columns[_FIRST].nonzero()[1:, 0].tolist()
    logged: dict[str, Any] = {}
    updates: defaultdict[tuple[int, int, str], dict[Any, Tensor]] = defaultdict(dict)
    for column in sorted(columns.keys() - {_FIRST}):
        match json.loads(column):
            case [name, path]:
                logged[name] = metrics[path]
            case [number, path, place]:
                values, shapes = (each.tensor_split(starts) for each in columns[column])
                for batch, (rows, sizes) in enumerate(zip(values, shapes, strict=True)):
                    width, *shape = sizes[0].tolist()
                    tensor = rows[:, :width].flatten()[: math.prod(shape)].view(shape)
                    updates[batch, number, path][place] = tensor.to(metrics[path].device)
    for (_, _, path), named in sorted(updates.items()):
        positional = [named.pop(n) for n in range(len(named)) if n in named]
        metrics[path].update(*positional, **named)
    return logged
