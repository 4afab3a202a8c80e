"""A shard's part of the model: its slice of the weights and, on shard 0, all other tensors."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from rainband.tensors import wire
from rainband.tensors.amendments import Amendments
from rainband.tensors.buffers import BufferMean, blend_buffers
from rainband.tensors.flat import Flat, Vector
from rainband.tensors.layout import Span
from rainband.v1.shard_pb2 import Commit
from rainband_ps.centre.table import Table
from rainband_ps.summing.inbox import Staged

Tensors = dict[str, Tensor]
"""As a checkpoint names them: `plane/name`, for this shard's piece of each."""

_BEST = "best."
_AMENDED = f"{wire.AMENDMENTS}/"
_NOTHING = Span(0, 0, (), ())


class Snapshot(NamedTuple):
    weights: Flat
    buffers: Flat
    untrained: Tensors


class Centre:
    """Where the workers keep the model, it `is_empty` and knows only its spans."""

    def __init__(
        self,
        span: Span,
        buffer_span: Span,
        tables: Sequence[Table] = (),
        is_empty: bool = False,
        fragments: Sequence[Span] = (),
    ) -> None:
        self.span, self.buffer_span, self.tables = span, buffer_span, tables
        self.weights = Flat(_NOTHING if is_empty else span)
        self.buffers = Flat(_NOTHING if is_empty else buffer_span)
        self.master: Vector = self.weights
        """What updates change: the weights, or a float32 copy where they have half precision."""
        if not self.weights.is_wide:
            wide = [r if r.element_size() >= 4 else r.float() for r in self.weights.regions]
            self.master = Vector(span, wide)
        self.untrained: Tensors = {}
        """Those that the model's code has changed since the origin."""
        self.version = self.buffers_version = self.untrained_version = 0
        self.fragments = [Flat(f, self.weights.raw[f.start : f.start + f.size]) for f in fragments]
        self.fragment_versions = [0] * len(fragments)

    def publish(self, fragments: Sequence[int] = ()) -> None:
        """Ends an update, which has changed only these fragments if any are named."""
        self.round_weights(fragments)
        self.version += 1
        for fragment in fragments or range(len(self.fragments)):
            self.fragment_versions[fragment] = self.version

    def round_weights(self, fragments: Sequence[int] = ()) -> None:
        if self.master is self.weights:
            return
        for part in [self.fragments[number] for number in fragments] or [self.weights]:
            masters = self.master.within(part.span).regions
            for own, master in zip(part.regions, masters, strict=True):
                if own.dtype != master.dtype:
                    own.copy_(master)

    def move(self, step: Vector, rate: float = 1) -> None:
        """`step` may be of a part of the span."""
        for weights, by in zip(self.master.within(step.span).regions, step.regions, strict=True):
            weights.add_(by, alpha=rate)

    def amend(self, amendments: Amendments) -> None:
        for piece, values in zip(self.master.span.pieces, self.master.pieces, strict=True):
            if edit := amendments.edits.get(piece.name):
                edit.apply(values, piece.first)
        if amendments.untrained:
            merged = self.untrained | amendments.untrained
            self.untrained = {name: tensor for name, tensor in merged.items() if tensor is not None}
            self.untrained_version = self.version + 1

    def blend_buffers(self, pushed: Flat | None, fraction: float) -> None:
        """None stands for buffers that the worker did not change."""
        if pushed is not None:
            blend_buffers(self.buffers, pushed, fraction)
            self.buffers_version = self.version + 1

    def state(self, weights_only: bool) -> Tensors:
        tensors = named(wire.WEIGHTS, self.weights) | named(wire.BUFFERS, self.buffers)
        tensors |= {f"{wire.WEIGHTS}/{t.name}": t.weights.view(-1) for t in self.tables}
        tensors |= {_AMENDED + name: tensor for name, tensor in self.untrained.items()}
        if self.master is not self.weights and not weights_only:
            tensors |= named("master", self.master)
        return tensors

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        fill(wire.WEIGHTS, self.weights, tensors)
        fill(wire.BUFFERS, self.buffers, tensors)
        for table in self.tables:
            table.weights.view(-1).copy_(tensors[f"{wire.WEIGHTS}/{table.name}"])
        self.untrained = _within(_AMENDED, tensors)
        self.master.assign(self.weights)
        fill("master", self.master, tensors)


class RoundBuffers:
    """Replaces the centre's buffers by the sample-weighted mean of a round's, in batch order."""

    def __init__(self, centre: Centre) -> None:
        self._centre = centre
        self._terms: dict[int, tuple[Flat | None, int]] = {}

    def add(self, accept: Commit.Accept, staged: Staged) -> None:
        self._terms[accept.first_batch] = staged.buffers and staged.buffers.clone(), accept.samples

    def apply(self) -> None:
        if any(buffers for buffers, _ in self._terms.values()):
            centre = self._centre
            unchanged, mean = centre.buffers.clone(), BufferMean(centre.buffers)
            for _, (buffers, samples) in sorted(self._terms.items()):
                mean.add(buffers or unchanged, samples)
            centre.buffers_version = centre.version + 1

    def clear(self) -> None:
        self._terms.clear()


def named(plane: str, vector: Vector) -> Tensors:
    pieces = zip(vector.span.pieces, vector.pieces, strict=True)
    return {f"{plane}/{piece.name}": tensor for piece, tensor in pieces}


def fill(plane: str, vector: Vector, tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in named(plane, vector).items():
        if name in tensors:
            tensor.copy_(tensors[name])


class Best:
    """The best weights so far, which early stopping returns to."""

    def __init__(self, centre: Centre) -> None:
        self._centre = centre
        self._tensors: Tensors = {}

    def keep(self, snapshot: int, kept: Snapshot) -> None:
        self._tensors = named(wire.WEIGHTS, kept.weights) | named(wire.BUFFERS, kept.buffers)
        self._tensors |= {_AMENDED + name: tensor for name, tensor in kept.untrained.items()}
        for table in self._centre.tables:
            self._tensors[f"{wire.WEIGHTS}/{table.name}"] = table.copy_at(snapshot).view(-1)

    def revert(self) -> None:
        self._centre.load(self._tensors)
        self._centre.buffers_version = self._centre.untrained_version = self._centre.version + 1

    def state(self) -> Tensors:
        return {_BEST + name: tensor for name, tensor in self._tensors.items()}

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = _within(_BEST, tensors)


def _within(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
