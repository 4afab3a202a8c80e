"""A shard's share of each step's mean gradient, worked out and sent while the pushes arrive.

Workers say which batches a push holds before they send it. Once such offers cover the step, each
range is averaged as soon as all of them have delivered it. That is a guess at which pushes shard 0
will accept. If it proves wrong, the mean is worked out again, and its chunks replace those sent.

The threads that wait to send the mean do the arithmetic, a chunk at a time and outside the lock.
So it spreads over the server's cores, and never holds up the reading of a push.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import cast

import torch
from torch import Tensor

from rainband.errors import SpecError
from rainband.job.plan import Plan
from rainband.tensors import wire
from rainband.tensors.buffers import BufferMean
from rainband.tensors.chunks import BUCKET_BYTES, Bucket, Encoded, encode_sum
from rainband.tensors.codecs import Codec
from rainband.tensors.flat import DTYPES, Flat, Vector, bytes_of, use_threads
from rainband.tensors.layout import Span
from rainband.v1 import shard_pb2 as pb
from rainband_ps.summing.delivery import CELL, Delivery, Values, cells_of

_POLL_SECONDS = 0.25
_BYTES_AT_ONCE = 32 << 20
"""Of pushes in shared memory, which have no chunks."""


@dataclass(eq=False)
class _Term:
    first_batch: int
    weight: float
    delivery: Delivery
    batches: frozenset[int] = frozenset()
    buffers: Flat | None = None
    samples: int = 0


@dataclass(eq=False)
class _StepMean:
    terms: list[_Term] = field(default_factory=list)
    """In batch order, so that the sum does not depend on the order of arrival."""
    values: Flat | None = None
    begun: int = 0
    """The cells that some thread has worked out, or is working on."""
    chunks: list[wire.Chunked] = field(default_factory=list)
    is_sealed: bool = False
    buffers: Flat | None = None
    buffers_share: float = 0.0
    amendments: bytes = b""


class StreamedMeans:
    """Any thread may call it."""

    def __init__(self, plan: Plan, span: Span, codec: Codec | None) -> None:
        self._plan, self._span, self._codec = plan, span, codec
        self.threads = 1
        """The most that may compute at once."""
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        """There is a chunk to work out or to send."""
        self._finished = threading.Condition(self._lock)
        self._in_progress: list[_StepMean] = []
        """The mean of each chunk that is being worked out."""
        self._deliveries: defaultdict[int, Delivery] = defaultdict(Delivery)
        self._offers: dict[int, _Term] = {}
        """By session, oldest first."""
        self._accepted: list[_Term] = []
        self._final: list[_Term] | None = None
        self._amendments = b""
        self._step = -1
        self._means: dict[int, _StepMean] = {}
        self._spare: list[Flat] = []

    # What a worker's stream brings.

    def offer(self, session: int, offer: pb.Offer) -> None:
        if not (offer.batches and 0 <= offer.weight < math.inf):
            raise SpecError("an offer needs batches, and a weight that is finite and 0 or more")
        with self._lock:
            self._offers.pop(session, None)
            if offer.step == self._step and self._final is None:
                batches, delivery = frozenset(offer.batches), self._deliveries[session]
                self._offers[session] = _Term(min(batches), offer.weight, delivery, batches)
            self._guess()

    def arrived(self, session: int, start: int, values: Values) -> None:
        is_float32 = isinstance(values, Encoded) or values.dtype == torch.float32
        if isinstance(values, Encoded) != bool(self._codec and is_float32):
            raise SpecError("a chunk of the gradient does not follow the run's compression")
        with self._lock:
            self._deliveries[session].add(start, values)
            if self._ready():
                self._changed.notify()

    def release(self, session: int) -> None:
        """The session's inbox is about to be used again, or its worker has taken its offer back."""
        with self._lock:
            self._deliveries.pop(session, None)
            if term := self._offers.pop(session, None):
                if term in self._accepted:
                    term.delivery.leave_inbox()
                    self._finished.wait_for(lambda: not self._in_progress)
                else:
                    self._guess()

    # What the commit log says.

    def accept(self, accept: pb.Commit.Accept, buffers: Flat | None) -> None:
        with self._lock:
            term = self._offers.get(accept.session)
            if term is None or (term.first_batch, term.weight) != (
                accept.first_batch,
                accept.weight,
            ):
                term = _Term(accept.first_batch, accept.weight, self._deliveries[accept.session])
                self._offers[accept.session] = term
            term.samples, term.buffers = accept.samples, buffers and buffers.clone()
            self._accepted.append(term)
            self._guess()

    def amend(self, amendments: bytes) -> None:
        self._amendments = amendments

    def update(self) -> None:
        with self._lock:
            self._final = sorted(self._accepted, key=lambda term: term.first_batch)

    def discard(self) -> None:
        with self._lock:
            self._offers, self._accepted, self._final = {}, [], self._final or []

    def seal(self, next_step: int, oldest_step: int) -> None:
        with self._lock:
            if self._step in self._means:
                final = self._final = self._final or []
                mean = self._mean_of(final)
                while self._in_progress or self._ready():
                    if not self._work():
                        self._finished.wait()
                mean.buffers, mean.buffers_share = _mean_buffers(final)
                mean.amendments, self._amendments = self._amendments, b""
                if mean.terms and self._codec:
                    self._residuals.reverse()
                mean.terms, mean.is_sealed = [], True
            for step in [step for step in self._means if step < oldest_step]:
                if (values := self._means.pop(step).values) and not self._spare:
                    self._spare.append(values)
            self._step, self._final, self._means[next_step] = next_step, None, _StepMean()
            self._changed.notify_all()

    # What goes back.

    def send(
        self, step: int, target: Vector | None, check: Callable[[], None]
    ) -> Generator[wire.Chunked, None, pb.Reply]:
        """The mean as chunks, or written to `target`. `check` raises if the wait is pointless."""
        mean, sent, is_sealed = None, 0, False
        target = None if self._codec else target
        while not is_sealed:
            with self._lock:
                while step > self._step:  # after a step that its worker took alone
                    self._changed.wait(_POLL_SECONDS)
                    check()
                if (latest := self._means.get(step)) is None:
                    return pb.Reply()
                mean, sent = latest, sent if latest is mean else 0
                fresh, is_sealed = [] if target else mean.chunks[sent:], mean.is_sealed
                if not (fresh or is_sealed or self._work() or self._changed.wait(_POLL_SECONDS)):
                    check()
            sent += len(fresh)
            yield from fresh
        assert mean is not None
        reply = pb.Reply(buffers_share=mean.buffers_share)
        if target and mean.values and mean.begun:
            use_threads(max(self.threads // self._plan.spec.workers, 1), self._span.size)
            target.assign(mean.values)
            reply.parts.add(name=wire.GRADIENT, size=self._span.size, shared=True)
        if mean.buffers:
            yield from wire.cut(wire.BUFFERS, mean.buffers.memory)
        yield from wire.cut(wire.AMENDMENTS, mean.amendments)
        # If it was dropped meanwhile, its memory may have gone to a later step's.
        return reply if step in self._means else pb.Reply()

    def _guess(self) -> None:
        """Of two offers of one batch the later is the likelier, being a straggler's backup."""
        if self._final is not None or self._step not in self._means:
            return
        missing, cover = set(self._plan.batches_of(self._step)), []
        for term in dict.fromkeys([*self._accepted, *reversed(self._offers.values())]):
            if term.batches and term.batches <= missing:
                missing -= term.batches
                cover.append(term)
        self._mean_of([] if missing else sorted(cover, key=lambda term: term.first_batch))

    def _mean_of(self, cover: list[_Term]) -> _StepMean:
        terms, mean = [term for term in cover if term.weight > 0], self._means[self._step]
        if terms != mean.terms:
            mean = self._means[self._step] = _StepMean(terms, mean.values)
            self._changed.notify_all()
        return mean

    def _ready(self) -> int:
        """The cells of the open step that can be worked out now."""
        mean = self._means.get(self._step)
        # A wrong guess writes to the same memory, so it must have come to rest.
        if not (mean and mean.terms) or any(each is not mean for each in self._in_progress):
            return 0
        ready = ~mean.begun
        for term in mean.terms:
            ready &= term.delivery.cells
        return ready

    def _work(self) -> bool:
        """Works out one range if there is one, and lets go of the lock meanwhile."""
        if len(self._in_progress) >= self.threads or not (ready := self._ready()):
            return False
        mean, stop = self._means[self._step], ready.bit_length() * CELL
        # No larger than any worker's own chunk, which suits that worker's link.
        start = max(term.delivery.start_of(stop - 1) for term in mean.terms)
        start = max(start, stop - _BYTES_AT_ONCE)
        dtype = self._span.region_of(start, stop - start).dtype
        bucket = Bucket(start, stop - start, self._codec if dtype == "F32" else None, DTYPES[dtype])
        terms = [(term.delivery.between(start, stop), term.weight) for term in mean.terms]
        if bucket.codec:
            work = partial(_encoded, bucket, terms, *self._residuals)
        else:
            mean.values = mean.values or (self._spare or [self._untouched_flat()]).pop()
            work = partial(_plain, bucket, terms, mean.values)
        mean.begun |= cells_of(start, stop)
        self._in_progress.append(mean)
        threads = max(self.threads // len(self._in_progress), 1)
        try:
            with _released(self._lock):
                use_threads(threads, bucket.size)
                chunks = work()
            mean.chunks += chunks
        except BaseException:
            mean.begun &= ~cells_of(start, stop)
            raise
        finally:
            self._in_progress.remove(mean)
            self._finished.notify_all()
            self._changed.notify_all()
        return True

    @cached_property
    def _residuals(self) -> list[Flat]:
        """What encoding has left out, as of the last step and as of this one."""
        return [Flat(self._span), Flat(self._span)]

    def _untouched_flat(self) -> Flat:
        return Flat(self._span, torch.empty(self._span.size, dtype=torch.uint8))


@contextmanager
def _released(lock: threading.Lock) -> Iterator[None]:
    lock.release()
    try:
        yield
    finally:
        lock.acquire()


def _encoded(
    bucket: Bucket, terms: list[tuple[Values, float]], before: Flat, after: Flat
) -> list[wire.Chunked]:
    """The mean itself is not kept: with the residual `before`, encoding makes it the one after."""
    codec, total = bucket.codec, sum(weight for _, weight in terms)
    shares = [
        (values, weight / total) for values, weight in cast(list[tuple[Encoded, float]], terms)
    ]
    assert codec is not None
    data = encode_sum(codec, shares, bucket.values(before.raw), bucket.values(after.raw))
    return [(bucket.describe(wire.GRADIENT), bytes_of(data))]


def _plain(bucket: Bucket, terms: list[tuple[Values, float]], into: Flat) -> list[wire.Chunked]:
    """Half precision is averaged in float32, and rounded once."""
    out = bucket.values(into.raw)
    work = out if out.element_size() >= 4 else torch.empty_like(out, dtype=torch.float32)
    (mean, total), *rest = cast(list[tuple[Tensor, float]], terms)
    for values, weight in rest:
        total += weight
        mean = torch.lerp(mean.to(work.dtype), values.to(work.dtype), weight / total, out=work)
    if mean is not out:
        out.copy_(mean)
    return [
        (chunk.describe(wire.GRADIENT), into.memory[chunk.offset : chunk.offset + chunk.size])
        for chunk in bucket.cut(BUCKET_BYTES)
    ]


def _mean_buffers(terms: list[_Term]) -> tuple[Flat | None, float]:
    """Over the pushes that changed them, and the share of the step's samples that those hold."""
    changed = [(term.buffers, term.samples) for term in terms if term.buffers]
    if not changed:
        return None, 0.0
    mean = BufferMean(into := changed[0][0])
    for buffers, samples in changed:
        mean.add(buffers, samples)
    return into, mean.samples / max(sum(term.samples for term in terms), 1)
