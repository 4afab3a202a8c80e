"""Lets the user's code run on the model for an experiment that leaves no trace in it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

_ROOM = 1 << 30
"""For the copies, of which the smallest come first. A forward pass seldom writes to a large one."""


@contextmanager
def with_stand_ins(model: nn.Module) -> Iterator[None]:
    """Inside, its tensors are copies. Afterwards its modules have their old attributes too.

    Putting values back would not do, since a backward pass may be waiting for the very tensors.
    """
    modules = list(model.modules())
    holders: list[Any] = [each._buffers for each in modules]
    # A sparse table's rows are pulled into the table itself.
    holders += [each._parameters for each in modules if not getattr(each, "sparse", False)]
    slots = [(held, k, v) for held in holders for k, v in held.items() if v is not None]
    copies, room = dict[int, Tensor](), _ROOM
    with ExitStack() as undo:
        for module in modules:
            undo.callback(_reset, vars(module), dict(vars(module)))
        for holder, name, tensor in sorted(slots, key=lambda slot: slot[2].numel()):
            if id(tensor) not in copies:
                if (room := room - tensor.numel() * tensor.element_size()) < 0:
                    break
                copies[id(tensor)] = _copy(tensor)
            undo.callback(holder.__setitem__, name, tensor)
            holder[name] = copies[id(tensor)]
        yield


def _copy(tensor: Tensor) -> Tensor:
    if type(tensor) is nn.Parameter:
        return nn.Parameter(tensor.detach().clone(), tensor.requires_grad)
    # A library's own kind of parameter, such as a quantized one, cannot be rebuilt.
    return tensor if isinstance(tensor, nn.Parameter) else tensor.detach().clone()


def _reset(attributes: dict[str, Any], old: dict[str, Any]) -> None:
    attributes.clear()
    attributes.update(old)
