"""How one part of a push is divided into work for the device, and into buckets for the shards."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rainband.tensors.chunks import BUCKET_BYTES, Bucket, buckets
from rainband.tensors.codecs import BLOCK, Codec, TopK
from rainband.tensors.flat import Flat
from rainband.trainer.device.flat import DeviceFlat
from rainband.trainer.link.stream import ShardStream


@dataclass(frozen=True, slots=True)
class Slot:
    """A bucket of one shard's span."""

    stream: ShardStream
    bucket: Bucket
    origin: int
    is_shared: bool
    rank: float
    """How far into that span it ends, from 0 to 1."""


@dataclass
class Load:
    """Slots that lie back to back in the buffer, and are encoded and copied to the host as one."""

    origin: int
    codec: Codec | None
    dtype: torch.dtype
    size: int = 0
    slots: list[Slot] = field(default_factory=list)
    parameters: int = 0
    """How many have bytes in it."""

    def of(self, flat: Flat) -> Tensor:
        return flat.raw[self.origin : self.origin + self.size].view(self.dtype)

    def goes_on_with(self, slot: Slot) -> bool:
        is_next = (self.origin + self.size, self.dtype) == (slot.origin, slot.bucket.dtype)
        can_be_cut = not self.codec or self.size % (4 * BLOCK) == 0
        return is_next and can_be_cut and not isinstance(self.codec, TopK)

    def cut(self, data: memoryview, slot: Slot, chunk: Bucket) -> memoryview:
        """One chunk of a slot, out of the load's bytes on the host."""
        start = slot.bucket.offset - (slot.origin - self.origin)
        return Bucket(start, self.size, self.codec).data_of(chunk, data)


class Route:
    """With `is_computed`, the flat does not hold the values until each load has been made."""

    def __init__(
        self,
        streams: Sequence[ShardStream],
        part: str,
        flat: DeviceFlat,
        codec: Codec | None,
        is_computed: bool,
    ) -> None:
        self.flat = flat
        self.segments = [stream.segment_for(flat) for stream in streams]
        slots = [
            slot
            for stream, segment in zip(streams, self.segments, strict=True)
            if is_computed or flat.device.staged or not segment  # or else there is nothing to do
            for slot in _slots(stream, part, codec, bool(segment))
        ]
        self.loads = _loads(slots, flat.device.bucket_bytes)
        self.loads_of: list[list[int]] = [[] for _ in flat.span.pieces]
        """By parameter."""
        extents = [(p.storage_offset() * p.element_size(), p.nbytes) for p in flat.pieces]
        for number, load in enumerate(self.loads):
            for index, (start, size) in enumerate(extents):
                if size and start < load.origin + load.size and load.origin < start + size:
                    self.loads_of[index].append(number)
                    load.parameters += 1
        self.waiting: dict[int, int] = {}
        """Of the push under way: by load, the parameters that it still waits for."""

    def begin(self) -> None:
        self.waiting = {number: load.parameters for number, load in enumerate(self.loads)}


def _slots(stream: ShardStream, part: str, codec: Codec | None, is_shared: bool) -> list[Slot]:
    span, slots = stream.span_of(part), []
    for bucket in buckets(span, codec):
        origin, end = span.origin_of(bucket.offset, bucket.size), bucket.offset + bucket.size
        slots.append(Slot(stream, bucket, origin, is_shared, end / span.size))
    return slots


def _loads(slots: list[Slot], enough: int) -> list[Load]:
    """Last first, as a backward pass goes; and the shards in turn, so that no link lies idle."""
    loads: list[Load] = []
    for slot in sorted(slots, key=lambda slot: slot.origin):
        # The first layers' leave when the backward pass is over, so their loads are small.
        has_room = loads and loads[-1].size < min(enough, max(loads[-1].origin, BUCKET_BYTES))
        if not (has_room and loads[-1].goes_on_with(slot)):
            loads.append(Load(slot.origin, slot.bucket.codec, slot.bucket.dtype))
        loads[-1].size += slot.bucket.size
        loads[-1].slots.insert(0, slot)
    return sorted(loads, key=lambda load: -load.slots[0].rank)
