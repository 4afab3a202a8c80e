"""One shard's stripe of one collective: what the ranks give, and what each of them gets.

Each range is worked out as soon as every rank has given it, so results go down while inputs are
still coming up.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import cast

import torch
from torch import Tensor

from rainband.errors import SpecError
from rainband.tensors import wire
from rainband.tensors.chunks import Encoded, covered, encode_sum
from rainband.tensors.codecs import Codec
from rainband.tensors.flat import bytes_of
from rainband.tensors.layout import Span
from rainband.tensors.reductions import reduce_into_first
from rainband.v1 import shard_pb2 as pb
from rainband.v1.node_pb2 import ByteRange

Job = Callable[[], list[tuple[int, wire.Chunked]]]
"""Works out one range, and gives its chunks, each with the rank that it is for."""


@dataclass(frozen=True, slots=True)
class _Piece:
    start: int
    stop: int
    values: Tensor | Encoded
    """A tensor is of bytes."""

    def cut(self, start: int, stop: int) -> Tensor | Encoded:
        low, high, values = start - self.start, stop - self.start, self.values
        return values[low:high] if isinstance(values, Tensor) else values.cut(low // 4, high // 4)


@dataclass
class Share:
    """One rank's part in a stripe."""

    stripe: "Stripe"
    call: pb.Collective
    missing: range
    """What it has yet to give."""
    pieces: deque[_Piece] = field(default_factory=deque)

    def add(self, chunk: pb.Chunk, data: memoryview) -> None:
        size = covered(chunk, len(data))
        if chunk.offset != self.missing.start or not 0 < size <= len(self.missing):
            raise SpecError("a collective's chunks must come in order, and within what it gives")
        if bool(chunk.codec) != bool(self.call.residual):
            raise SpecError("only a collective with a residual is encoded")
        start, stop = chunk.offset, chunk.offset + size
        values: Tensor | Encoded = torch.frombuffer(data, dtype=torch.uint8)
        if chunk.codec:
            values = Encoded.read(chunk, data, Span.of_one("F32", stop))
        self.pieces.append(_Piece(start, stop, values))
        self.missing = self.missing[size:]


class Stripe:
    """Only its jobs may run in several threads. `residuals` outlast it, by their names."""

    def __init__(self, codec: Codec | None, residuals: dict[str, Tensor]) -> None:
        self._codec, self._residuals = codec, residuals
        self._shares: dict[int, Share] = {}
        """By rank, in order."""
        self._is_agreed = False
        self._done = 0
        """Of a reduction, the bytes before this have their jobs."""

    def join(self, rank: int, call: pb.Collective) -> Share:
        """If the ranks disagree, nothing comes of it, and shard 0 says why."""
        share = Share(self, call, _overlap(call.gives, _bytes_in(call.stripe)))
        self._shares = dict(sorted({**self._shares, rank: share}.items()))
        self._done = call.stripe.offset
        if self._shares.keys() == set(call.channel.ranks):
            self._is_agreed = len({each.call.signature for each in self._shares.values()}) == 1
        return share

    @property
    def is_complete(self) -> bool:
        """No other rank will join."""
        return self._is_agreed

    def jobs(self) -> Iterator[Job]:
        """Those that have become possible."""
        shares = self._shares.values()
        if not self._is_agreed:
            return
        call = next(iter(shares)).call
        for share in () if call.reduction else shares:
            while share.pieces:
                piece = share.pieces.popleft()
                yield partial(self._deal, piece.start, cast(Tensor, piece.values))
        while all(share.pieces for share in shares):
            start, self._done = self._done, min(share.pieces[0].stop for share in shares)
            terms = [share.pieces[0].cut(start, self._done) for share in shares]
            for share in (share for share in shares if share.pieces[0].stop == self._done):
                share.pieces.popleft()
            if call.residual:
                residual = self._residual(call)[(start - call.stripe.offset) // 4 :]
                yield partial(self._average, start, cast(list[Encoded], terms), residual)
            else:
                yield partial(self._reduce, start, cast(list[Tensor], terms), call)

    def _reduce(
        self, start: int, terms: list[Tensor], call: pb.Collective
    ) -> list[tuple[int, wire.Chunked]]:
        dtype = getattr(torch, call.dtype)
        reduce_into_first(call.reduction, [term.view(dtype) for term in terms])
        return self._deal(start, terms[0])

    def _deal(self, start: int, result: Tensor) -> list[tuple[int, wire.Chunked]]:
        dealt, data = [], bytes_of(result)
        for rank, share in self._shares.items():
            call = share.call
            if own := _overlap(call.wants, range(start, start + len(data))):
                chunk = pb.Chunk(part=call.part, offset=own.start - call.wants.offset)
                dealt.append((rank, (chunk, data[own.start - start : own.stop - start])))
        return dealt

    def _average(
        self, start: int, terms: list[Encoded], residual: Tensor
    ) -> list[tuple[int, wire.Chunked]]:
        """Of compressed gradients, which every rank wants whole."""
        assert self._codec is not None
        residual = residual[: terms[0].count]
        weighted = [(term, 1 / len(terms)) for term in terms]
        data = bytes_of(encode_sum(self._codec, weighted, residual, residual))
        residual.nan_to_num_(0, 0, 0)  # a step that overflows is skipped, and must leave nothing
        describe = partial(pb.Chunk, offset=start, codec=self._codec.id, size=residual.nbytes)
        return [(rank, (describe(part=s.call.part), data)) for rank, s in self._shares.items()]

    def _residual(self, call: pb.Collective) -> Tensor:
        if call.residual not in self._residuals:
            self._residuals[call.residual] = torch.zeros(call.stripe.size // 4)
        return self._residuals[call.residual]


def _bytes_in(span: ByteRange) -> range:
    return range(span.offset, span.offset + span.size)


def _overlap(span: ByteRange, other: range) -> range:
    return range(max(span.offset, other.start), min(span.offset + span.size, other.stop))
