"""Packs nested state for storing or sending: tensors as tensors, and the rest as JSON.

That JSON is itself stored as a tensor of bytes, since a safetensors header may have only 100 MB.
"""

import base64
import inspect
import json
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rainband.errors import ModelError
from rainband.tensors.flat import DTYPE_NAMES, DTYPES, bytes_of, read_file, stream_file, tensor_of

_PLANE = "kept/."
"""No parameter's name begins with a dot, so none of these is taken for a parameter's state."""
_REST = f"{_PLANE}json"
_MOST_TENSORS = 100_000
"""Each takes room in the header. Any more, as in a long list of losses, go with the rest."""
_DEEPEST = 20
"""Objects that hold each other would go on for ever."""
PLAIN = {type(None), bool, int, float, str}
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


@dataclass(frozen=True)
class Nested:
    """The state of an object that another's state holds, as a warm-up holds the next scheduler."""

    state: Any


def has_state(kind: object) -> bool:
    return hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")


def encode_state(state: Any, where: str) -> bytes:
    """As a safetensors file."""
    tensors: dict[str, Tensor] = {}
    packed = pack(state, where, tensors)
    on_host = {key: tensor.detach().to("cpu", copy=True) for key, tensor in tensors.items()}
    return b"".join(stream_file(with_rest(on_host, packed), {}))


def decode_state(data: bytes, device: torch.device) -> Any:
    tensors, metadata = read_file(data)
    return unpack(rest_of(tensors, metadata.get("state", "")), tensors, device)


def with_rest(tensors: Mapping[str, Tensor], packed: Any) -> dict[str, Tensor]:
    return {**tensors, _REST: tensor_of(json.dumps(packed).encode())}


def rest_of(tensors: Mapping[str, Tensor], in_header: str) -> Any:
    """A checkpoint of format 1 has it in the header."""
    return json.loads(bytes(bytes_of(tensors[_REST])) if _REST in tensors else in_header)


def is_code(value: object) -> bool:
    """Every worker has its own copy of that."""
    return inspect.isroutine(value) or isinstance(value, partial)


def pack(value: Any, where: str, tensors: dict[str, Tensor] | None) -> Any:
    """Plain values stand for themselves, and all else is a list that opens with its kind.

    Tensors are added to `tensors`, or without that are written out.
    """
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return [kind, pack(torch.from_numpy(np.array(value)), where, tensors)]
    if type(value) in PLAIN:
        return value
    if isinstance(value, Tensor) and value.dtype in DTYPE_NAMES and value.layout == torch.strided:
        if tensors is None or len(tensors) >= _MOST_TENSORS:
            text = base64.b64encode(bytes_of(value.detach().cpu())).decode()
            return ["bytes", text, DTYPE_NAMES[value.dtype], list(value.shape), value.is_cpu]
        tensors[key := f"{_PLANE}{len(tensors)}"] = value
        return ["tensor", key, value.is_cpu]
    if isinstance(value, Mapping):
        items = [
            [pack(key, where, tensors), pack(item, f"{where}[{key!r}]", tensors)]
            for key, item in value.items()
            if not is_code(item)
        ]
        return ["counter" if isinstance(value, Counter) else "dict", items]
    if type(value) in (*_SEQUENCES.values(), deque, torch.Size):
        items = [
            item if type(item) in PLAIN else pack(item, f"{where}[{n}]", tensors)
            for n, item in enumerate(value)
        ]
        kind = "tuple" if isinstance(value, tuple) else type(value).__name__
        return [kind, items, getattr(value, "maxlen", None)]
    if isinstance(value, torch.dtype):
        return ["dtype", str(value).removeprefix("torch.")]
    if isinstance(value, Nested):
        return ["nested", pack(value.state, where, tensors)]
    if has_state(type(value)) and where.count("[") < _DEEPEST:
        return ["nested", pack(value.state_dict(), where, tensors)]
    raise ModelError(
        f"the state of {where} is a {type(value).__name__}, which cannot be stored; a state may "
        "hold dense tensors, arrays, numbers, text, and lists, tuples, sets and dicts of those"
    )


def unpack(packed: Any, tensors: Mapping[str, Tensor], device: torch.device) -> Any:
    if type(packed) in PLAIN:
        return packed
    unpacked = partial(unpack, tensors=tensors, device=device)
    match packed:
        case ["array" | "scalar" as kind, tensor]:
            array = unpacked(tensor).numpy()
            return array if kind == "array" else array[()]
        case ["tensor", key, is_cpu]:
            return tensors[key] if is_cpu else tensors[key].to(device)
        case ["bytes", text, dtype, shape, is_cpu]:
            tensor = tensor_of(base64.b64decode(text), DTYPES[dtype]).view(shape)
            return tensor if is_cpu else tensor.to(device)
        case ["dict" | "counter" as kind, items]:
            entries = {unpacked(key): unpacked(item) for key, item in items}
            return entries if kind == "dict" else Counter(entries)
        case ["deque", items, longest]:
            return deque(map(unpacked, items), longest)
        case ["nested", state]:
            return Nested(unpacked(state))
        case ["dtype", name]:
            return getattr(torch, name)
        case [kind, items, _]:
            return _SEQUENCES[kind](map(unpacked, items))
    return packed
