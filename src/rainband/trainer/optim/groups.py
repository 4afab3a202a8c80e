"""The values in optimizers' `param_groups`, in a form that can be compared and sent as JSON."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from rainband.tensors.optimizers import LOCAL_KEYS, GroupValues

Group = dict[str, Any]


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def groups_of(optimizers: Iterable[Optimizer]) -> list[Group]:
    """Not to be held on to, since `load_state_dict` replaces them."""
    return [group for optimizer in optimizers for group in optimizer.param_groups]


def read_values(groups: Sequence[Group]) -> list[GroupValues]:
    return [
        {key: plain for key, value in group.items() for plain in _plain(key, value)}
        for group in groups
    ]


def holds(group: Group, key: str, value: Any) -> bool:
    """Whether the group has that plain value, in whichever type."""
    return key in group and _plain(key, group[key]) == [value]


def write_value(group: Group, key: str, value: Any) -> None:
    """A value that is equal already keeps its type, and a tensor stays the same tensor."""
    value = tuple(value) if isinstance(group.get(key), tuple) else value
    if holds(group, key, value):
        return
    if isinstance(group.get(key), Tensor):
        group[key].fill_(value)
    else:
        group[key] = value


def _plain(key: str, value: Any) -> list[Any]:
    """The value as JSON can hold it, or nothing if it cannot or should not travel."""
    if key in LOCAL_KEYS:
        return []
    if value is None or type(value) in (bool, int, float, str):
        return [value]
    try:
        plain = json.loads(json.dumps(value, default=float))  # tensors and NumPy's scalars
    except (TypeError, ValueError, RuntimeError):
        return []
    return [tuple(plain) if isinstance(value, tuple) else plain]
