"""The kernels as single launches of the Triton programs."""

import threading
from typing import Any

import torch
from torch import Tensor

from rainband.tensors import positions
from rainband.tensors.codecs import Bf16, Codec, Dense, Int4, Int8, Levels, TopK, check_size
from rainband.trainer.device.kernels import programs
from rainband.trainer.device.kernels.plain import Change, Kernels, Momentum

_PER_PROGRAM: int = programs.ROWS.value * programs.COLUMNS.value
_ONE_AT_A_TIME = threading.Lock()
"""Shards' pulls are decoded in threads, and Triton's interpreter keeps its state in globals."""


class FusedCodec:
    """bf16, int8 or int4, with the same bytes as the PyTorch codec."""

    def __init__(self, plain: Dense, program: int) -> None:
        self.id, self._size, self._program = plain.id, plain.size, program
        self._levels = plain if isinstance(plain, Levels) else None

    def encode(
        self, values: Tensor, residual: Tensor | None = None, change: Change | None = None
    ) -> Tensor:
        data = values.new_empty(self._size(len(values)), dtype=torch.uint8)
        if len(values):
            _encode(values, change, residual, *self._split(data, len(values)), self._program)
        return data

    def decode(self, data: Tensor, out: Tensor, add: bool = False) -> None:
        check_size(data, self._size(len(out)))
        if len(out):
            encoded, scales = self._split(data, len(out))
            _launch(programs.decode, len(out), [encoded, scales, out], self._program, add)

    def _split(self, data: Tensor, count: int) -> tuple[Tensor, Tensor | None]:
        if not self._levels:
            return data.view(torch.bfloat16), None
        scales, levels = self._levels.split(data, count)
        return levels, scales


class FusedTopK(TopK):
    """PyTorch still selects and sorts, and gathers the chosen values."""

    _values = FusedCodec(Int8(), programs.INT8.value)

    def encode(
        self, values: Tensor, residual: Tensor | None = None, change: Change | None = None
    ) -> Tensor:
        total = torch.zeros_like(values) if residual is None else residual
        _encode(values, change, total, sizes := torch.empty_like(total), None, programs.SIZES.value)
        return self._encode_largest(total, sizes, residual)

    def _pack(self, chosen: Tensor, count: int) -> Tensor:
        kept = len(chosen)
        words = chosen.new_zeros(positions.words(kept, count), dtype=torch.int32)
        _launch(programs.pack_positions, kept, [chosen, words], positions.low_bits(kept, count))
        return words.view(torch.uint8)


class FusedKernels(Kernels):
    def __init__(self) -> None:
        forms = (Bf16(), programs.BF16), (Int8(), programs.INT8), (Int4(), programs.INT4)
        self._codecs: dict[int, FusedCodec] = {
            plain.id: FusedCodec(plain, program.value) for plain, program in forms
        }

    def change(self, values: Tensor, change: Change, out: Tensor) -> None:
        _encode(values, change, None, out, None, programs.RAW.value)

    def encode(
        self, codec: Codec, values: Tensor, residual: Tensor | None, change: Change | None = None
    ) -> Tensor:
        if isinstance(codec, TopK):
            return FusedTopK(codec.fraction).encode(values, residual, change)
        return self._codecs[codec.id].encode(values, residual, change)

    def decode(self, codec: Dense, data: Tensor, out: Tensor, add: bool) -> None:
        self._codecs[codec.id].decode(data, out, add)

    def accumulate(self, gradient: Tensor, out: Tensor, add: bool, momentum: Momentum) -> None:
        tensors: list[Tensor | None] = [gradient, out, momentum.velocity, momentum.weights]
        numbers = float(momentum.factor), float(momentum.decay)
        _launch(programs.accumulate, len(out), tensors, *numbers, add, bool(momentum.decay))

    def squared_norm(self, values: Tensor) -> Tensor:
        wide = torch.promote_types(values.dtype, torch.float32)
        partial_sums = values.new_empty(_programs(len(values)), dtype=wide)
        _launch(programs.squared_norm, len(values), [values, partial_sums])
        return partial_sums.sum()


def _encode(
    values: Tensor,
    change: Change | None,
    residual: Tensor | None,
    out: Tensor,
    scales: Tensor | None,
    codec: int,
) -> None:
    centre, alpha, moves = (
        (change.centre, change.alpha, change.moves) if change else (None, 1, False)
    )
    switches = change is not None, moves, residual is not None
    tensors = [values, centre, residual, out, scales]
    _launch(programs.encode, len(values), tensors, float(alpha), codec, *switches)


def _launch(program: Any, count: int, tensors: list[Tensor | None], *options: object) -> None:
    """None stands for a tensor that these options leave unused."""
    if count:
        bits = [
            t.view(torch.int16) if t is not None and t.dtype == torch.bfloat16 else t
            for t in tensors
        ]
        with _ONE_AT_A_TIME:
            program[(_programs(count),)](*bits, count, *options)


def _programs(count: int) -> int:
    return -(-count // _PER_PROGRAM)
