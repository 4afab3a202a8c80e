"""The Triton programs. Each reads and writes every element once; `plain.py` defines the results.

Offsets are 64-bit. bfloat16 is handled as its bits, because Triton's interpreter truncates where
a GPU rounds, and this way both give what PyTorch does.
"""

import triton
import triton.language as tl

from rainband.tensors import codecs

RAW, SIZES, BF16, INT8, INT4 = (tl.constexpr(number) for number in range(5))
"""What `encode` writes. With SIZES, for `topk` to choose by, the residual keeps everything.
Those from INT8 on have scales."""
COLUMNS = tl.constexpr(codecs.BLOCK)
ROWS = tl.constexpr(8)
"""A program takes this many rows, each of which is one block with a scale."""
_SMALLEST_SCALE = tl.constexpr(codecs.SMALLEST_SCALE)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it rounds a float32 to the nearest even integer


@triton.jit
def _rows() -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)


@triton.jit
def _offsets() -> tl.tensor:
    return _rows()[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _pairs() -> tl.tensor:
    """The offsets of int4's bytes."""
    return _rows()[:, None] * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[None, :]


@triton.jit
def _widen(stored: tl.tensor) -> tl.tensor:
    if stored.dtype == tl.int16:
        return (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif stored.dtype == tl.float16:
        return stored.to(tl.float32)
    else:
        return stored


@triton.jit
def _narrow(values: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    """In the form that `pointer` stores."""
    if pointer.dtype.element_ty == tl.int16:
        bits = values.to(tl.int32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return tl.where(values == values, rounded, 0x7FC0).to(tl.int16)
    else:
        return values.to(pointer.dtype.element_ty)


@triton.jit
def _load(pointer: tl.tensor, offsets: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return _widen(tl.load(pointer + offsets, mask=inside, other=0))


@triton.jit
def _store(pointer: tl.tensor, offsets: tl.tensor, inside: tl.tensor, values: tl.tensor) -> None:
    tl.store(pointer + offsets, _narrow(values, pointer), mask=inside)


@triton.jit
def encode(
    values: tl.tensor,
    centre: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    alpha: tl.float64,
    codec: tl.constexpr,
    relative: tl.constexpr,
    moves: tl.constexpr,
    feedback: tl.constexpr,
) -> None:
    """The difference, the local update, error feedback and the encoding, as far as asked for."""
    offsets = _offsets()
    inside = offsets < count
    x = _load(values, offsets, inside)
    sent = x
    if relative:
        difference = (x - _load(centre, offsets, inside)) * tl.full([], alpha, x.dtype)
        sent = _widen(_narrow(difference, values))
        if moves:
            _store(values, offsets, inside, x - sent)
    if feedback:
        sent += _load(residual, offsets, inside)
    if codec >= INT8:
        top: tl.constexpr = 127 if codec == INT8 else 7
        # A GPU's maximum passes over NaN, which must not come out as a finite value.
        sizes = tl.where(sent == sent, tl.abs(sent), float("inf"))
        scale = tl.div_rn(tl.max(sizes, axis=1), tl.full([ROWS], top, tl.float32))
        scale = tl.maximum(scale, tl.full([ROWS], _SMALLEST_SCALE, tl.float32))
        inverse = tl.div_rn(tl.full([ROWS], 1, tl.float32), scale)
        levels = (sent * inverse[:, None] + _ROUNDER) - _ROUNDER
        tl.store(scales + _rows(), scale, mask=_rows() * COLUMNS < count)
        whole = tl.where(levels == levels, levels, 0).to(tl.int8)
        if codec == INT8:
            tl.store(out + offsets, whole, mask=inside)
        else:
            low, high = tl.split(tl.reshape(whole + 8, [ROWS, COLUMNS // 2, 2]))
            tl.store(out + _pairs(), low | (high << 4), mask=2 * _pairs() < count)
        received = levels * scale[:, None]
    elif codec == SIZES:
        tl.store(out + offsets, tl.abs(sent), mask=inside)
        received = tl.zeros_like(sent)
    else:
        stored = _narrow(sent, out)
        tl.store(out + offsets, stored, mask=inside)
        received = _widen(stored)
    if feedback:
        _store(residual, offsets, inside, sent - received)


@triton.jit
def decode(
    data: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    codec: tl.constexpr,
    add: tl.constexpr,
) -> None:
    offsets = _offsets()
    inside = offsets < count
    if codec == INT4:
        pairs = tl.load(data + _pairs(), mask=2 * _pairs() < count, other=0)
        values = (tl.interleave(pairs & 15, (pairs >> 4) & 15) - 8).to(tl.float32)
    else:
        values = _load(data, offsets, inside).to(tl.float32)
    if codec >= INT8:
        values *= tl.load(scales + _rows(), mask=_rows() * COLUMNS < count, other=0)[:, None]
    if add:
        values += _load(out, offsets, inside)
    _store(out, offsets, inside, values)


@triton.jit
def pack_positions(chosen: tl.tensor, words: tl.tensor, count: tl.tensor, width: tl.int64) -> None:
    """`positions.pack`, into words that are zero."""
    ranks = _offsets()
    inside = ranks < count
    position = tl.load(chosen + ranks, mask=inside, other=0)
    high, start = position >> width, ranks * width
    low = (position - (high << width)) << (start & 31)
    _set_bits(words + (start >> 5), low, inside)
    _set_bits(words + ((start >> 5) + 1), low >> 32, inside)
    mark = count * width + high + ranks
    _set_bits(words + (mark >> 5), tl.full([], 1, tl.int64) << (mark & 31), inside)


@triton.jit
def _set_bits(words: tl.tensor, bits: tl.tensor, inside: tl.tensor) -> None:
    tl.atomic_or(words, bits.to(tl.int32), mask=inside & (bits != 0), sem="relaxed")


@triton.jit
def accumulate(
    gradient: tl.tensor,
    out: tl.tensor,
    velocity: tl.tensor,
    weights: tl.tensor,
    count: tl.tensor,
    factor: tl.float64,
    decay: tl.float64,
    add: tl.constexpr,
    decays: tl.constexpr,
) -> None:
    offsets = _offsets()
    inside = offsets < count
    total = _load(gradient, offsets, inside)
    if add:
        total += _load(out, offsets, inside)
    if decays:
        total += tl.full([], decay, total.dtype) * _load(weights, offsets, inside)
    momentum = tl.full([], factor, total.dtype)
    moving = momentum * _load(velocity, offsets, inside) + total
    _store(velocity, offsets, inside, moving)
    _store(out, offsets, inside, total + momentum * moving)


@triton.jit
def squared_norm(values: tl.tensor, partial_sums: tl.tensor, count: tl.tensor) -> None:
    offsets = _offsets()
    x = _load(values, offsets, offsets < count)
    squares = tl.where(tl.abs(x) < float("inf"), x * x, float("nan"))
    tl.store(partial_sums + tl.program_id(0), tl.sum(tl.sum(squares, axis=1), axis=0))
