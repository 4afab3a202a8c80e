"""The objects whose state goes with the model."""

from collections.abc import Callable, Container, Mapping, MutableMapping
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from rainband.errors import ModelError
from rainband.tensors.optimizers import LOCAL_KEYS
from rainband.trainer.optim.groups import parameters_of
from rainband.trainer.packing import (
    PLAIN,
    Nested,
    decode_state,
    encode_state,
    has_state,
    is_code,
    pack,
    rest_of,
    unpack,
    with_rest,
)

T = TypeVar("T")


class Kept:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.on_add: Callable[[str, Any, Any], None] = lambda name, kept, state: None
        self._objects: dict[str, Any] = {}
        self._unclaimed: dict[str, Any] = {}
        """States that came before their objects, which a hook may keep only when first called."""

    def add(self, name: str, kept: Any) -> None:
        if not (isinstance(kept, MutableMapping) or has_state(kept)):
            raise ModelError(
                f"run.keep cannot keep {name}, which is a {type(kept).__name__}; it takes objects "
                "with state_dict and load_state_dict, and dicts"
            )
        if self._objects.get(name) is not kept:
            state = _state_of(kept)
            pack(state, name, {})  # what cannot be stored shows now, not in a minute
            self._objects[name] = kept
            self.on_add(name, kept, state)
        if name in self._unclaimed:
            _load(kept, self._unclaimed.pop(name))

    def remove(self, kind: type[T]) -> dict[str, T]:
        """Those of a kind whose state is looked after elsewhere."""
        names = [name for name, kept in self._objects.items() if isinstance(kept, kind)]
        return {name: self._objects.pop(name) for name in names}

    def encode(self) -> bytes:
        """Empty if there is nothing."""
        return encode_state(states, "run.keep") if (states := self._states()) else b""

    def decode(self, data: bytes) -> None:
        self._take(decode_state(data, self._device) if data else {})

    def pack(self) -> dict[str, Tensor]:
        """The objects' own tensors are not copied."""
        tensors: dict[str, Tensor] = {}
        packed = {name: pack(state, name, tensors) for name, state in self._states().items()}
        return with_rest(tensors, packed)

    def optimizer_tensors(self) -> dict[str, Tensor]:
        return {
            f"{name}/{number}/{key}": value
            for name, kept in self._objects.items()
            if isinstance(kept, Optimizer)
            for number, parameter in enumerate(parameters_of(kept))
            for key, value in kept.state.get(parameter, {}).items()
            if isinstance(value, Tensor)
        }

    def load(
        self, tensors: Mapping[str, Tensor], metadata: Mapping[str, str], but: Container[str] = ()
    ) -> None:
        packed = rest_of(tensors, metadata.get("kept", "{}"))
        self._take({k: unpack(v, tensors, self._device) for k, v in packed.items() if k not in but})

    def _states(self) -> dict[str, Any]:
        return {name: _state_of(kept) for name, kept in self._objects.items()} | self._unclaimed

    def _take(self, states: dict[str, Any]) -> None:
        self._unclaimed = states
        for name, kept in self._objects.items():
            if name in self._unclaimed:
                _load(kept, self._unclaimed.pop(name))


def _state_of(kept: Any) -> Any:
    return kept.state_dict() if has_state(kept) else kept


def _load(kept: Any, state: Any) -> None:
    state = _load_nested(cache(partial(_state_of, kept)), state)
    if isinstance(kept, Optimizer) and {"state", "param_groups"} <= state.keys():
        _load_optimizer(kept, state)
    elif has_state(kept):
        kept.load_state_dict(state)
    else:
        _update(kept, state)


def _load_nested(own: Callable[[], Any], state: Any) -> Any:
    """Loads each object that our `own` state holds, and gives the state with those in it."""

    def inner(key: Any) -> Any:
        part = state[key]
        return part if type(part) in PLAIN else _load_nested(lambda: own()[key], part)

    if isinstance(state, Nested):
        _load(own(), state.state)
        return own()
    if type(state) is dict:
        return {key: inner(key) for key in state}
    return type(state)(map(inner, range(len(state)))) if type(state) in (list, tuple) else state


def _load_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> None:
    # How it computes is this worker's own affair, since the other may have had a GPU.
    for own, saved in zip(optimizer.param_groups, state["param_groups"], strict=False):
        saved |= {k: v for k, v in own.items() if k in LOCAL_KEYS - {"params"} or is_code(v)}
    groups = list(optimizer.param_groups)
    optimizer.load_state_dict(state)
    # PyTorch has made new groups, but the loop may have names for the old ones.
    for number, (group, new) in enumerate(zip(groups, optimizer.param_groups, strict=True)):
        group.update(new)
        optimizer.param_groups[number] = group
    # PyTorch has cast all state to its parameter's dtype, be it a count or a float32 moment.
    for own, saved in zip(optimizer.param_groups, state["param_groups"], strict=True):
        for parameter, number in zip(own["params"], saved["params"], strict=True):
            loaded = optimizer.state.get(parameter, {})
            for key, value in state["state"].get(number, {}).items():
                if isinstance(value, Tensor) and isinstance(cast := loaded.get(key), Tensor):
                    loaded[key] = cast if cast.dtype == value.dtype else value.to(cast.device)


@torch.no_grad()
def _update(kept: MutableMapping[Any, Any], state: Mapping[Any, Any]) -> None:
    """In place as far as it goes, since the loop may have other names for what the dict holds."""
    for key in [key for key, own in kept.items() if key not in state and not is_code(own)]:
        del kept[key]
    for key, value in state.items():
        match kept.get(key), value:
            case Tensor() as own, Tensor() if (own.shape, own.dtype) == (value.shape, value.dtype):
                own.copy_(value)
            case dict() as own, dict():
                _update(own, value)
            case list() as own, list():
                own[:] = value
            case _:
                kept[key] = value
