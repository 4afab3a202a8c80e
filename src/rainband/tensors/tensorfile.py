"""The header of a safetensors file.

The safetensors library works on whole files. Shards stream theirs to the coordinator and read
back single ranges, and the coordinator joins them without importing torch; for that they need
only this index of where each tensor's bytes lie.
"""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

WIDTHS = {
    **dict.fromkeys(["F64", "I64", "U64", "C64"], 8),
    **dict.fromkeys(["F32", "I32", "U32"], 4),
    **dict.fromkeys(["F16", "BF16", "I16", "U16"], 2),
    **dict.fromkeys(["I8", "U8", "BOOL", "F8_E4M3", "F8_E5M2"], 1),
}

_MAX_HEADER_BYTES = 2_000_000_000
"""The format allows 100 MB, but a checkpoint of format 1 may have more, with a run's kept state."""


@dataclass(frozen=True)
class Entry:
    dtype: str
    shape: tuple[int, ...]
    offset: int
    """From the start of the file."""

    @property
    def size(self) -> int:
        return math.prod(self.shape) * WIDTHS[self.dtype]


@dataclass(frozen=True)
class Index:
    entries: dict[str, Entry]
    metadata: dict[str, str]


def encode_header(
    tensors: Iterable[tuple[str, str, Sequence[int]]], metadata: Mapping[str, str]
) -> tuple[bytes, list[str]]:
    """Takes (name, dtype, shape) triples; gives the header and the order of the data after it."""
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    order, offset = [], 0
    # Widest first, so that every tensor is aligned for a reader that maps the file.
    for name, dtype, shape in sorted(tensors, key=lambda tensor: -WIDTHS[tensor[1]]):
        end = offset + math.prod(shape) * WIDTHS[dtype]
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [offset, end]}
        order.append(name)
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, order


def read_index(read: Callable[[int, int], bytes]) -> Index:
    """`read(offset, size)` gives the file's bytes. Raises ValueError for any other format."""
    length = int.from_bytes(read(0, 8), "little")
    if length > _MAX_HEADER_BYTES:
        raise ValueError("not a safetensors file")
    try:
        header = json.loads(read(8, length))
        metadata = header.pop("__metadata__", None) or {}
        entries = {
            name: Entry(item["dtype"], tuple(item["shape"]), 8 + length + item["data_offsets"][0])
            for name, item in header.items()
        }
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError("not a safetensors file") from error
    return Index(entries, metadata)


def shortfall(indexes: Sequence[Index], shapes: Mapping[str, Sequence[int]]) -> str | None:
    """Says which tensor the files' pieces do not add up to, if there is one."""
    for name, shape in shapes.items():
        pieces = [index.entries[name] for index in indexes if name in index.entries]
        if (held := sum(math.prod(piece.shape) for piece in pieces)) != math.prod(shape):
            return f"has {held:,} of the {math.prod(shape):,} values of {name}"
    return None
