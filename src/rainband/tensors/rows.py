"""The `rows` part of a push: the gradients of the sparse tables' rows that a batch touched.

For each table that has a gradient: its number and the count of rows as int64, then the rows' ids
as int64, then their values in the table's dtype, padded to a multiple of 8 bytes.
"""

import struct
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from rainband.errors import SpecError
from rainband.job.blueprint import TensorSpec
from rainband.tensors.flat import bytes_of, tensor_of
from rainband.tensors.layout import rows_of

_HEAD = struct.Struct("<qq")


def split_ids(table: TensorSpec, ids: Tensor, shards: int) -> list[int]:
    """How many of the sorted ids each shard holds."""
    if shards == 1:
        return [len(ids)]
    ends = torch.tensor([0, *(rows_of(table, shard, shards).stop for shard in range(shards))])
    return torch.searchsorted(ids, ends).diff().tolist()


def encode_rows(tables: Mapping[int, tuple[Tensor, Tensor]]) -> bytes:
    fields: list[bytes | memoryview] = []
    for number, (ids, values) in tables.items():
        fields += _HEAD.pack(number, len(ids)), bytes_of(ids), bytes_of(values)
        fields.append(bytes(-values.nbytes % 8))
    return b"".join(fields)


def decode_rows(data: bytes, tables: Sequence[Tensor]) -> dict[int, tuple[Tensor, Tensor]]:
    found, rest = {}, memoryview(data)
    while rest:
        number, count = _HEAD.unpack_from(rest) if len(rest) >= _HEAD.size else (-1, 0)
        if not 0 <= number < len(tables) or number in found or count < 0:
            raise SpecError("the push's rows are not of this run's tables")
        table, middle = tables[number], _HEAD.size + 8 * count
        end = middle + count * table.shape[1] * table.element_size()
        if end > len(rest):
            raise SpecError("the push's rows are cut short")
        values = tensor_of(rest[middle:end], table.dtype).view(count, table.shape[1])
        found[number] = tensor_of(rest[_HEAD.size : middle], torch.int64), values
        rest = rest[end + -end % 8 :]
    return found
