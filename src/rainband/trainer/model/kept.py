"""The objects whose state goes with the model: tensors as tensors, and the rest as JSON.

That JSON is itself stored as a tensor of bytes, since a safetensors header may have only 100 MB.
"""

import base64
import inspect
import json
from collections import Counter, deque
from collections.abc import Mapping, MutableMapping
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from rainband.errors import ModelError
from rainband.tensors.flat import DTYPE_NAMES, DTYPES, bytes_of, read_file, stream_file, tensor_of
from rainband.tensors.optimizers import LOCAL_KEYS

T = TypeVar("T")

_PLANE = "kept/."
"""No parameter's name begins with a dot, so none of these is taken for a parameter's state."""
_REST = f"{_PLANE}json"
_MOST_TENSORS = 100_000
"""Each takes room in the header. Any more, as in a long list of losses, go with the rest."""
_PLAIN = {type(None), bool, int, float, str}
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


class Kept:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._objects: dict[str, Any] = {}
        self._unclaimed: dict[str, Any] = {}
        """States that came before their objects, which a hook may keep only when first called."""

    def add(self, name: str, kept: Any) -> None:
        if not (isinstance(kept, MutableMapping) or _has_state(kept)):
            raise ModelError(
                f"run.keep cannot keep {name}, which is a {type(kept).__name__}; it takes objects "
                "with state_dict and load_state_dict, and dicts"
            )
        if self._objects.get(name) is not kept:
            _pack(_state_of(kept), name, {})  # what cannot be stored shows now, not in a minute
            self._objects[name] = kept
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
        packed = {name: _pack(state, name, tensors) for name, state in self._states().items()}
        return _with_rest(tensors, packed)

    def load(self, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
        packed = _rest(tensors, metadata.get("kept", "{}"))
        self._take({k: _unpack(v, tensors, self._device) for k, v in packed.items()})

    def _states(self) -> dict[str, Any]:
        return {name: _state_of(kept) for name, kept in self._objects.items()} | self._unclaimed

    def _take(self, states: dict[str, Any]) -> None:
        self._unclaimed = states
        for name, kept in self._objects.items():
            if name in self._unclaimed:
                _load(kept, self._unclaimed.pop(name))


def encode_state(state: Any, where: str) -> bytes:
    """As a safetensors file."""
    tensors: dict[str, Tensor] = {}
    packed = _pack(state, where, tensors)
    on_host = {key: tensor.detach().to("cpu", copy=True) for key, tensor in tensors.items()}
    return b"".join(stream_file(_with_rest(on_host, packed), {}))


def decode_state(data: bytes, device: torch.device) -> Any:
    tensors, metadata = read_file(data)
    return _unpack(_rest(tensors, metadata.get("state", "")), tensors, device)


def _with_rest(tensors: Mapping[str, Tensor], packed: Any) -> dict[str, Tensor]:
    return {**tensors, _REST: tensor_of(json.dumps(packed).encode())}


def _rest(tensors: Mapping[str, Tensor], in_header: str) -> Any:
    """A checkpoint of format 1 has it in the header."""
    return json.loads(bytes(bytes_of(tensors[_REST])) if _REST in tensors else in_header)


def _has_state(kept: object) -> bool:
    return hasattr(kept, "state_dict") and hasattr(kept, "load_state_dict")


def _state_of(kept: Any) -> Any:
    return kept.state_dict() if _has_state(kept) else kept


def _is_code(value: object) -> bool:
    """Every worker has its own copy of that."""
    return inspect.isroutine(value) or isinstance(value, partial)


def _pack(value: Any, where: str, tensors: dict[str, Tensor]) -> Any:
    """Plain values stand for themselves, and all else is a list that opens with its kind."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return [kind, _pack(torch.from_numpy(np.array(value)), where, tensors)]
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Tensor) and value.dtype in DTYPE_NAMES and value.layout == torch.strided:
        if len(tensors) >= _MOST_TENSORS:
            text = base64.b64encode(bytes_of(value.detach().cpu())).decode()
            return ["bytes", text, DTYPE_NAMES[value.dtype], list(value.shape), value.is_cpu]
        tensors[key := f"{_PLANE}{len(tensors)}"] = value
        return ["tensor", key, value.is_cpu]
    if isinstance(value, Mapping):
        items = [
            [_pack(key, where, tensors), _pack(item, f"{where}[{key!r}]", tensors)]
            for key, item in value.items()
            if not _is_code(item)
        ]
        return ["counter" if isinstance(value, Counter) else "dict", items]
    if type(value) in (*_SEQUENCES.values(), deque, torch.Size):
        items = [
            item if type(item) in _PLAIN else _pack(item, f"{where}[{n}]", tensors)
            for n, item in enumerate(value)
        ]
        kind = "tuple" if isinstance(value, tuple) else type(value).__name__
        return [kind, items, getattr(value, "maxlen", None)]
    if isinstance(value, torch.dtype):
        return ["dtype", str(value).removeprefix("torch.")]
    raise ModelError(
        f"the state of {where} is a {type(value).__name__}, which cannot be stored; a state may "
        "hold dense tensors, arrays, numbers, text, and lists, tuples, sets and dicts of those"
    )


def _unpack(packed: Any, tensors: Mapping[str, Tensor], device: torch.device) -> Any:
    if type(packed) in _PLAIN:
        return packed
    unpack = partial(_unpack, tensors=tensors, device=device)
    match packed:
        case ["array" | "scalar" as kind, tensor]:
            array = unpack(tensor).numpy()
            return array if kind == "array" else array[()]
        case ["tensor", key, is_cpu]:
            return tensors[key] if is_cpu else tensors[key].to(device)
        case ["bytes", text, dtype, shape, is_cpu]:
            tensor = tensor_of(base64.b64decode(text), DTYPES[dtype]).view(shape)
            return tensor if is_cpu else tensor.to(device)
        case ["dict" | "counter" as kind, items]:
            entries = {unpack(key): unpack(item) for key, item in items}
            return entries if kind == "dict" else Counter(entries)
        case ["deque", items, longest]:
            return deque(map(unpack, items), longest)
        case ["dtype", name]:
            return getattr(torch, name)
        case [kind, items, _]:
            return _SEQUENCES[kind](map(unpack, items))
    return packed


def _load(kept: Any, state: Any) -> None:
    if isinstance(kept, Optimizer) and {"state", "param_groups"} <= state.keys():
        _load_optimizer(kept, state)
    elif _has_state(kept):
        kept.load_state_dict(state)
    else:
        _update(kept, state)


def _load_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> None:
    # How it computes is this worker's own affair, since the other may have had a GPU.
    for own, saved in zip(optimizer.param_groups, state["param_groups"], strict=False):
        saved |= {k: v for k, v in own.items() if k in LOCAL_KEYS - {"params"} or _is_code(v)}
    optimizer.load_state_dict(state)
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
    for key in [key for key, own in kept.items() if key not in state and not _is_code(own)]:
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
