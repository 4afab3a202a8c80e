"""Loads the file that the spec's `weights` names."""

import io
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from rainband.errors import ModelError
from rainband.tensors.weights_file import UNREADABLE, is_safetensors, plain_name

_LISTED = 8


def load_starting_weights(model: nn.Module, data: bytes, name: str) -> None:
    """Either of the two may be compiled, or have compiled parts."""
    given = {plain_name(key): value for key, value in _parse(data, name).items()}
    state = model.state_dict(keep_vars=True)
    own = {plain_name(key): value for key, value in state.items() if isinstance(value, Tensor)}
    supplied = {id(own[key]) for key in given if key in own}  # one name of a tied tensor will do
    faults = {
        "missing": [f"{k} {list(v.shape)}" for k, v in own.items() if id(v) not in supplied],
        "not in the model": [f"{k} {list(v.shape)}" for k, v in given.items() if k not in own],
        "wrong shape": [
            f"{key} is {list(value.shape)} in the file and {list(own[key].shape)} in the model"
            for key, value in given.items()
            if key in own and value.shape != own[key].shape
        ],
    }
    if found := [f"{fault}: {_abridge(keys)}" for fault, keys in faults.items() if keys]:
        raise ModelError(f"{name} does not fit the model; {'; '.join(found)}")
    with torch.no_grad():
        for key, value in given.items():
            own[key].copy_(value)


def _parse(data: bytes, name: str) -> dict[str, Tensor]:
    """By content, whatever the file is called."""
    state: Any
    try:
        if is_safetensors(data):
            state = safetensors.torch.load(data)
        else:
            state = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception:  # each reader has many kinds of its own
        raise ModelError(f"{name} {UNREADABLE}") from None
    if not isinstance(state, Mapping):
        raise ModelError(f"{name} holds a {type(state).__name__}, not a state dict")
    # A training checkpoint usually keeps the state dict under one of these.
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(state.get(key), Mapping):
            state = state[key]
            break
    if others := [str(key) for key, value in state.items() if not isinstance(value, Tensor)]:
        raise ModelError(f"{name} is not a state dict; these are not tensors: {_abridge(others)}")
    return {str(key): value for key, value in state.items()}


def _abridge(items: list[str]) -> str:
    rest = f" and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return ", ".join(items[:_LISTED]) + rest
