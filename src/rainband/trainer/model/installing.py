"""Puts values into the tensors of a model that the optimizer does not train."""

from collections.abc import Iterable
from itertools import chain

from torch import Tensor, nn

from rainband.trainer.model.inventory import Inventory
from rainband.trainer.model.signs import data_of, set_data


def install(
    model: nn.Module, values: Iterable[tuple[str, Tensor | None]], inventory: Inventory
) -> None:
    """As `load_state_dict`, except that a tensor may have another shape, or be new, or be gone."""
    state, computed = model.state_dict(keep_vars=True), {}
    own = set(map(id, chain(model.parameters(), model.buffers())))
    for name, value in values:
        tensor = state.get(name)
        if tensor is None or value is None:
            _replace_buffer(model, name, value, name in inventory.empty_buffers)
            continue
        is_original = tensor is inventory.frozen.get(name)
        if id(tensor) not in own:  # such as extra state
            computed[name] = value.to(tensor.device, copy=True)
        elif not (is_original or isinstance(tensor, nn.Parameter)):
            _replace_buffer(model, name, value)  # the model's replacement may be a view of anything
        elif (tensor.shape, tensor.dtype) == (
            value.shape,
            value.dtype,
        ) and 0 not in tensor.stride():
            data_of(tensor).copy_(value)
        else:
            set_data(tensor, value.to(tensor.device, copy=True))
    if computed:
        state = model.state_dict()
        state.update(computed)
        model.load_state_dict(state)


def _replace_buffer(
    model: nn.Module, name: str, value: Tensor | None, keeps_name: bool = True
) -> None:
    path, _, leaf = name.rpartition(".")
    module, device = model.get_submodule(path), next(model.parameters()).device
    module.register_buffer(leaf, None if value is None else value.to(device, copy=True))
    if value is None and not keeps_name:
        delattr(module, leaf)
