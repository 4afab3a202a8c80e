"""Gets a shard's weights to its workers: through shared memory, as chunks, or encoded."""

import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from weakref import WeakSet

import torch

from rainband.errors import SpecError
from rainband.spec import RunSpec
from rainband.tensors import wire
from rainband.tensors.amendments import Amendments
from rainband.tensors.chunks import encode_flat
from rainband.tensors.codecs import Bf16, pull_codec
from rainband.tensors.flat import Flat, Vector, bytes_of, tensor_of
from rainband.v1.shard_pb2 import Part
from rainband_ps.centre.mirror import Mirror
from rainband_ps.centre.rule import Rule
from rainband_ps.centre.weights import Centre, Snapshot, Tensors


class Outgoing:
    """The parts of one reply, all of one version.

    It reads the live weights as the chunks are sent, which needs no copy of them. If an
    update comes first, `freeze` reads the rest before the weights change.
    """

    def __init__(self, version: int) -> None:
        self.version = version
        self.parts: list[Part] = []
        self._unread: Iterator[wire.Chunked] = iter(())
        self._frozen: deque[wire.Chunked] = deque()
        self._copies: list[tuple[Vector, Vector]] = []
        self._lock = threading.Lock()

    def add(self, part: Part, chunks: Iterable[wire.Chunked] = ()) -> None:
        self.parts.append(part)
        self._unread = chain(self._unread, chunks)

    def add_shared(self, part: Part, source: Vector, target: Vector) -> None:
        self.parts.append(part)
        self._copies.append((source, target))

    def write_shared(self) -> None:
        """Before the reply is sent, and outside the shard's lock, so that copies overlap."""
        with self._lock:
            while self._copies:
                source, target = self._copies.pop()
                target.assign(source)

    def freeze(self) -> None:
        self.write_shared()
        with self._lock:
            self._frozen.extend(self._unread)

    def __iter__(self) -> Iterator[wire.Chunked]:
        while True:
            with self._lock:
                chunk = self._frozen.popleft() if self._frozen else next(self._unread, None)
            if chunk is None:
                return
            yield chunk


class Publisher:
    """`into` gives, by part, the worker's own memory where it shares that with us."""

    def __init__(self, spec: RunSpec, centre: Centre, rule: Rule) -> None:
        self._centre, self._rule = centre, rule
        self._codec = pull_codec(spec)
        # Adam divides by its state, which would not survive being rounded to zero.
        self._state_codec = None if spec.compression == "none" else Bf16()
        self._mirrors: dict[tuple[int | None, str], Mirror] = {}
        """By audience and part."""
        self._fragments_sent: defaultdict[int, dict[int, int]] = defaultdict(dict)
        """By session, the version of each fragment that it holds."""
        self.snapshots: dict[int, Snapshot] = {}
        self._outgoing: WeakSet[Outgoing] = WeakSet()

    def fetch(
        self, session: int, have: int | None, into: Mapping[str, Vector], exact: bool
    ) -> Outgoing:
        """What has changed since version `have`."""
        centre, outgoing = self._centre, Outgoing(self._centre.version)
        if have == centre.version:
            return outgoing
        if centre.fragments and not exact:
            self._add_fragments(outgoing, session, range(len(centre.fragments)))
        elif self._codec is None or exact:
            _add(outgoing, wire.WEIGHTS, centre.weights, into)
        else:
            key = self._rule.pacing.rounds.audience(session), wire.WEIGHTS
            self._add_change(outgoing, key, centre.weights, have, centre.version)
        if have is None or have < centre.buffers_version:
            _add(outgoing, wire.BUFFERS, centre.buffers, into)
        if centre.untrained_version > (have or 0) or (have is None and centre.untrained):
            _add_untrained(outgoing, centre.untrained)
        for name, value in self._rule.published().items():
            if isinstance(value, bytes):
                outgoing.add(Part(name=name, size=len(value)), wire.cut(name, value))
            else:
                _add(outgoing, name, value, into, self._state_codec)
        self._outgoing.add(outgoing)
        return outgoing

    def fetch_fragments(self, session: int, fragments: Sequence[int]) -> Outgoing:
        if max(fragments) >= len(self._centre.fragments):
            raise SpecError(f"the weights have no fragment {max(fragments)}")
        outgoing = Outgoing(self._centre.version)
        self._add_fragments(outgoing, session, fragments)
        self._outgoing.add(outgoing)
        return outgoing

    def fetch_snapshot(self, snapshot: int, into: Mapping[str, Vector]) -> Outgoing:
        """Never encoded, so that an evaluation is of the real weights. Empty once it is over."""
        outgoing = Outgoing(self._centre.version)
        if kept := self.snapshots.get(snapshot):
            _add(outgoing, wire.WEIGHTS, kept.weights, into)
            _add(outgoing, wire.BUFFERS, kept.buffers, into)
            if kept.untrained:
                _add_untrained(outgoing, kept.untrained)
        return outgoing

    def look_up(self, number: int, ids: bytes, snapshot: int | None) -> Outgoing:
        if number >= len(self._centre.tables) or len(ids) % 8:
            raise SpecError(f"that is no lookup in one of {len(self._centre.tables)} tables")
        table, outgoing = self._centre.tables[number], Outgoing(self._centre.version)
        values = table.read(table.rows(tensor_of(ids, torch.int64)), snapshot)
        if values is not None:
            data = bytes_of(values)
            outgoing.add(Part(name=wire.ROWS, size=len(data)), wire.cut(wire.ROWS, data))
        return outgoing

    def snapshot(self, commit: int) -> None:
        weights, buffers = self._centre.weights.clone(), self._centre.buffers.clone()
        self.snapshots[commit] = Snapshot(weights, buffers, self._centre.untrained)
        for table in self._centre.tables:
            table.snapshot(commit)

    def forget(self, snapshot: int) -> None:
        del self.snapshots[snapshot]
        for table in self._centre.tables:
            table.forget(snapshot)

    def close(self, session: int) -> None:
        self._mirrors.pop((session, wire.WEIGHTS), None)
        self._fragments_sent.pop(session, None)

    def before_update(self) -> None:
        for outgoing in self._outgoing:
            outgoing.freeze()
        self._outgoing.clear()
        for mirror in self._mirrors.values():
            mirror.finish()

    def _add_fragments(self, outgoing: Outgoing, session: int, fragments: Iterable[int]) -> None:
        """All workers pull a fragment after the same update, so one encoding serves them all."""
        sent = self._fragments_sent[session]
        for number in fragments:
            have, version = sent.get(number), self._centre.fragment_versions[number]
            part, weights = wire.fragment(wire.WEIGHTS, number), self._centre.fragments[number]
            sent[number] = version
            if have == version:
                continue
            if self._codec:
                self._add_change(outgoing, (None, part), weights, have, version)
            else:
                _add(outgoing, part, weights, {})

    def _add_change(
        self,
        outgoing: Outgoing,
        key: tuple[int | None, str],
        weights: Flat,
        have: int | None,
        version: int,
    ) -> None:
        assert self._codec is not None
        _, part = key
        if key not in self._mirrors:
            self._mirrors[key] = Mirror(weights, version, self._codec, part)
        outgoing.add(
            Part(name=part, size=weights.span.size), self._mirrors[key].chunks(have, version)
        )


def _add_untrained(outgoing: Outgoing, tensors: Tensors) -> None:
    data = Amendments(untrained={**tensors}).encode()
    outgoing.add(Part(name=wire.AMENDMENTS, size=len(data)), wire.cut(wire.AMENDMENTS, data))


def _add(
    outgoing: Outgoing, name: str, flat: Flat, into: Mapping[str, Vector], codec: Bf16 | None = None
) -> None:
    if name in into:
        outgoing.add_shared(Part(name=name, size=flat.span.size, shared=True), flat, into[name])
    elif flat.span.size or name != wire.BUFFERS:
        outgoing.add(Part(name=name, size=flat.span.size), encode_flat(name, flat, codec))
