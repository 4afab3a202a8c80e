"""A shard's share of each step's mean gradient, worked out and sent while the pushes arrive.

Workers say which batches a push holds before they send it. Once such offers cover the step, each
range is averaged as soon as all of them have delivered it. That is a guess at which pushes shard 0
will accept. If it proves wrong, the mean is worked out again, and its chunks replace those sent.
"""

import math
import threading
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rainband.errors import SpecError
from rainband.job.plan import Plan
from rainband.rpc.channels import CHUNK_BYTES
from rainband.tensors import wire
from rainband.tensors.chunks import Bucket
from rainband.tensors.codecs import Codec
from rainband.tensors.flat import DTYPES, Flat, blend, bytes_of
from rainband.tensors.layout import CUT_ALIGNMENT, Span
from rainband.v1 import shard_pb2 as pb
from rainband_ps.decide.commits import Accept
from rainband_ps.state.inbox import Staged

_POLL_SECONDS = 0.25
_CELL = CUT_ALIGNMENT
"""Ranges are sets of cells of this many bytes, held as the bits of an int."""


@dataclass(eq=False)
class _Term:
    first_batch: int
    weight: float
    values: Flat
    batches: frozenset[int] = frozenset()
    arrived: int = 0
    chunk_size: int = 0
    """Of its largest chunk, which is what suits its worker's link."""
    buffers: Flat | None = None
    samples: int = 0


@dataclass(eq=False)
class _Mean:
    terms: list[_Term] = field(default_factory=list)
    """In batch order, so that the sum does not depend on the order of arrival."""
    values: Flat | None = None
    done: int = 0
    chunks: list[tuple[pb.Chunk, memoryview]] = field(default_factory=list)
    is_sealed: bool = False
    buffers: Flat | None = None
    buffers_share: float = 0.0
    amendments: bytes = b""


class Means:
    """Any thread may call it."""

    def __init__(self, plan: Plan, span: Span, codec: Codec | None) -> None:
        self._plan, self._span, self._codec = plan, span, codec
        self._all = _cells(0, span.size)
        self._changed = threading.Condition()
        self._offers: dict[int, _Term] = {}
        """By session, oldest first. Their values lie in their sessions' inboxes."""
        self._accepted: list[_Term] = []
        self._final: list[_Term] | None = None
        self._amendments = b""
        self._step = -1
        self._means: dict[int, _Mean] = {}
        self._spare: list[Flat] = []
        # What encoding has left out, as of the last step and as of this one.
        self._residuals = [Flat(span), Flat(span)] if codec else []

    # What a worker's stream brings.

    def offer(self, session: int, offer: pb.Offer, values: Flat) -> None:
        if not (offer.batches and 0 <= offer.weight < math.inf):
            raise SpecError("an offer needs batches, and a weight that is finite and 0 or more")
        with self._changed:
            self._offers.pop(session, None)
            if offer.step == self._step and self._final is None:
                term = _Term(min(offer.batches), offer.weight, values, frozenset(offer.batches))
                term.arrived = self._all if offer.segment else 0
                self._offers[session] = term
            self._guess()

    def arrived(self, session: int, offset: int, size: int) -> None:
        with self._changed:
            if term := self._offers.get(session):
                term.arrived |= _cells(offset, size)
                term.chunk_size = max(term.chunk_size, size)
                if term in self._means[self._step].terms:
                    self._work_out(self._means[self._step])

    def release(self, session: int) -> None:
        """The session's inbox is about to be used again, or its worker has taken its offer back."""
        with self._changed:
            if term := self._offers.pop(session, None):
                if term in self._accepted:
                    term.values = term.values.clone()
                else:
                    self._guess()

    # What the commit log says.

    def accept(self, accept: Accept, staged: Staged) -> None:
        values, buffers = staged.flats[wire.GRADIENT], staged.flats.get(wire.BUFFERS)
        with self._changed:
            term = self._offers.get(accept.session)
            offered = term and (term.first_batch, term.weight, term.values)
            if term is None or offered != (accept.first_batch, accept.weight, values):
                term = _Term(accept.first_batch, accept.weight, values)
                self._offers[accept.session] = term
            term.arrived, term.samples = self._all, accept.samples
            term.buffers = buffers and buffers.clone()
            self._accepted.append(term)
            self._guess()

    def amend(self, amendments: bytes) -> None:
        self._amendments = amendments

    def update(self) -> None:
        with self._changed:
            self._final = self._accepted

    def discard(self) -> None:
        with self._changed:
            self._offers, self._accepted, self._final = {}, [], self._final or []

    def seal(self, next_step: int, oldest_step: int) -> None:
        with self._changed:
            if self._step in self._means:
                final = sorted(self._final or [], key=lambda term: term.first_batch)
                mean = self._mean_of(final)
                mean.buffers, mean.buffers_share = _mean_buffers(final)
                mean.amendments, self._amendments = self._amendments, b""
                if mean.terms:
                    self._residuals.reverse()
                mean.terms, mean.is_sealed = [], True
            for step in [step for step in self._means if step < oldest_step]:
                if (values := self._means.pop(step).values) and not self._spare:
                    self._spare.append(values)
            self._step, self._final, self._means[next_step] = next_step, None, _Mean()
            self._changed.notify_all()

    # What goes back.

    def send(
        self, step: int, target: Flat | None, check: Callable[[], None]
    ) -> Generator[bytes, None, pb.Reply]:
        """The mean as frames, or written to `target`. `check` raises if the wait is pointless."""
        mean, sent, is_sealed = None, 0, False
        target = None if self._codec else target
        while not is_sealed:
            with self._changed:
                if (latest := self._means.get(step)) is None:
                    return pb.Reply(gone=True)
                mean, sent = latest, sent if latest is mean else 0
                fresh, is_sealed = [] if target else mean.chunks[sent:], mean.is_sealed
                if not (fresh or is_sealed):
                    self._changed.wait(_POLL_SECONDS)
                    check()
            sent += len(fresh)
            yield from (wire.encode_chunk(chunk, data) for chunk, data in fresh)
        assert mean is not None
        reply = pb.Reply(buffers_share=mean.buffers_share)
        if target and mean.values and mean.done:
            target.raw.copy_(mean.values.raw)
            reply.parts.add(name=wire.GRADIENT, size=self._span.size, shared=True)
        if mean.buffers:
            yield from wire.encode_part(wire.BUFFERS, mean.buffers.memory)
        yield from wire.encode_part(wire.AMENDMENTS, mean.amendments)
        # If it was dropped meanwhile, its memory may have gone to a later step's.
        reply.gone = step not in self._means
        return reply

    def _guess(self) -> None:
        """Of two offers of one batch the later is the likelier, being a straggler's stand-in."""
        if self._final is not None or self._step not in self._means:
            return
        missing, cover = set(self._plan.batches_of(self._step)), []
        for term in dict.fromkeys([*self._accepted, *reversed(self._offers.values())]):
            if term.batches and term.batches <= missing:
                missing -= term.batches
                cover.append(term)
        self._mean_of([] if missing else sorted(cover, key=lambda term: term.first_batch))

    def _mean_of(self, cover: list[_Term]) -> _Mean:
        terms, mean = [term for term in cover if term.weight > 0], self._means[self._step]
        if terms != mean.terms:
            mean = self._means[self._step] = _Mean(terms, mean.values)
        self._work_out(mean)
        return mean

    def _work_out(self, mean: _Mean) -> None:
        ready = self._all & ~mean.done
        for term in mean.terms:
            ready &= term.arrived
        if not (ready and mean.terms):
            return
        longest = min((term.chunk_size for term in mean.terms if term.chunk_size), default=0)
        for bucket in self._buckets(ready, max(longest or CHUNK_BYTES, _CELL) // _CELL * _CELL):
            terms = [(bucket.values(term.values.raw), term.weight) for term in mean.terms]
            if bucket.codec:  # the mean itself is not kept: encoding makes it the new residual
                before, after = (bucket.values(each.raw) for each in self._residuals)
                _average(terms, after)
                data = bytes_of(bucket.codec.encode(before, after))
            else:
                mean.values = mean.values or (self._spare or [Flat(self._span)]).pop()
                _average(terms, bucket.values(mean.values.raw))
                data = mean.values.memory[bucket.offset : bucket.offset + bucket.size]
            mean.chunks.append((bucket.describe(wire.GRADIENT), data))
        mean.done |= ready
        self._changed.notify_all()

    def _buckets(self, cells: int, longest: int) -> Iterator[Bucket]:
        for start, stop in _ranges(cells):
            for region in self._span.regions:
                codec, dtype = self._codec if region.dtype == "F32" else None, DTYPES[region.dtype]
                end = min(stop, region.start + region.size)
                for at in range(max(start, region.start), end, longest):
                    yield Bucket(at, min(longest, end - at), codec, dtype)


def _cells(offset: int, size: int) -> int:
    """Those that lie wholly within the range."""
    first, stop = -(-offset // _CELL), (offset + size) // _CELL
    return ((1 << max(stop - first, 0)) - 1) << first


def _ranges(cells: int) -> Iterator[tuple[int, int]]:
    """Each run of set bits, in bytes."""
    while cells:
        lowest = cells & -cells
        after = (cells + lowest) & ~cells
        yield (lowest.bit_length() - 1) * _CELL, (after.bit_length() - 1) * _CELL
        cells &= -after


def _average(terms: list[tuple[Tensor, float]], out: Tensor) -> None:
    """Half precision is averaged in float32, and rounded once."""
    work = out if out.element_size() >= 4 else torch.empty_like(out, dtype=torch.float32)
    (mean, total), *rest = terms
    for values, weight in rest:
        total += weight
        mean = torch.lerp(mean.to(work.dtype), values.to(work.dtype), weight / total, out=work)
    if mean is not out:
        out.copy_(mean)


def _mean_buffers(terms: list[_Term]) -> tuple[Flat | None, float]:
    """Over the pushes that changed them, and the share of the step's samples that those hold."""
    mean, samples = None, 0
    for term in terms:
        if term.buffers:
            mean, samples = mean or term.buffers, samples + term.samples
            for own, theirs in zip(mean.regions, term.buffers.regions, strict=True):
                blend(own, theirs, term.samples / samples)
    return mean, samples / max(sum(term.samples for term in terms), 1)
