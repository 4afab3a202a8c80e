"""Reads one shard's share of a checkpoint, however many shards wrote it."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Protocol

import torch

from rainband.errors import RainbandError
from rainband.job.blueprint import Blueprint
from rainband.job.position import POSITION_KEY, RunPosition
from rainband.tensors import wire
from rainband.tensors.flat import DTYPES, bytes_of
from rainband.tensors.layout import Piece
from rainband.tensors.tensorfile import WIDTHS, Index, read_index, shortfall
from rainband_ps.centre.weights import Tensors

_MASTER = "master"


class Source(Protocol):
    def read(self, file: str, offset: int, size: int) -> bytes: ...

    def read_into(self, file: str, targets: list[tuple[int, memoryview]]) -> None: ...


def read_checkpoint(
    source: Source,
    files: Sequence[str],
    blueprint: Blueprint,
    wanted: Sequence[Piece],
    has_uncut: bool,
) -> tuple[Tensors, RunPosition]:
    """Each file holds consecutive pieces of `plane/name`; together they make up the tensor.

    A scalar, such as Adam's step, stands whole beside every piece. Buffers and extras are not
    cut: they belong to shard 0.
    """
    indexes = [read_index(partial(source.read, file)) for file in files]
    shapes = _shapes(blueprint, indexes)
    if fault := shortfall(indexes, shapes):
        raise RainbandError(f"the checkpoint in {', '.join(files)} {fault}")
    pieces = {piece.name: piece for piece in wanted}
    tensors: Tensors = {}
    passed: dict[str, int] = {}
    for file, index in zip(files, indexes, strict=True):
        targets = []
        for key, entry in index.entries.items():
            plane, _, name = key.partition("/")
            uncut = plane.endswith(wire.UNCUT)
            if not (has_uncut if uncut else name in pieces):
                continue
            dtype, width = DTYPES[entry.dtype], WIDTHS[entry.dtype]
            if uncut or not entry.shape:
                tensors[key] = torch.empty(entry.shape, dtype=dtype)
                targets.append((entry.offset, bytes_of(tensors[key])))
                continue
            if key not in shapes:
                continue
            piece, first = pieces[name], passed.get(key, 0)
            passed[key] = first + math.prod(entry.shape)
            if key not in tensors:
                tensors[key] = torch.empty(piece.count, dtype=dtype)
            start, stop = max(first, piece.first), min(passed[key], piece.first + piece.count)
            if start < stop:
                target = tensors[key][start - piece.first : stop - piece.first]
                targets.append((entry.offset + (start - first) * width, bytes_of(target)))
        source.read_into(file, targets)
    return tensors, RunPosition.from_json(indexes[0].metadata.get(POSITION_KEY, "{}"))


def _shapes(blueprint: Blueprint, indexes: Sequence[Index]) -> dict[str, Sequence[int]]:
    """What the pieces must add up to: the model, and any state that has a value for each weight."""
    weights = {spec.name: spec for spec in (*blueprint.parameters, *blueprint.tables)}
    shapes: dict[str, Sequence[int]] = {f"{wire.WEIGHTS}/{k}": v.shape for k, v in weights.items()}
    shapes |= {f"{wire.BUFFERS}/{spec.name}": spec.shape for spec in blueprint.buffers}
    for key, entry in (each for index in indexes for each in index.entries.items()):
        plane, _, name = key.partition("/")
        is_cut = entry.shape and name in weights and not plane.endswith(wire.UNCUT)
        # A float32 weight is its own master, which only shards with narrower weights store again.
        if is_cut and (plane, entry.dtype) != (_MASTER, weights[name].dtype):
            shapes[key] = weights[name].shape
    return shapes
