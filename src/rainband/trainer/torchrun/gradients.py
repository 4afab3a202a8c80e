"""Compresses DDP's gradients, and nothing else that a script sends.

A communication hook is the only sure way to tell them from its other all-reduces.
"""

import concurrent.futures
import functools
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._distributed_c10d import GradBucket
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from rainband.tensors.chunks import BUCKET_BYTES, Bucket
from rainband.tensors.codecs import Codec, Dense
from rainband.tensors.layout import CUT_ALIGNMENT, Span
from rainband.trainer.device.device import Arrival
from rainband.trainer.device.flat import DeviceFlat
from rainband.trainer.torchrun.calls import Calls, device_of
from rainband.trainer.torchrun.collective import Collective, Given
from rainband.trainer.torchrun.group import Group, future_of
from rainband.trainer.torchrun.hook_order import register_as_it_is
from rainband.trainer.torchrun.nodes import NodesGroup
from rainband.v1.node_pb2 import ByteRange

_BYTES_IN_CACHE = 2 << 20
_TOPK_GRAINS = 8
"""`topk` chooses within each, and so can be spread over as many shards."""


def compress_with(codec: Codec) -> None:
    """From now on, each DDP model gets the hook at its first call, unless it has the script's."""
    forward, seen = DistributedDataParallel.forward, weakref.WeakSet[nn.Module]()

    def register(model: DistributedDataParallel) -> None:
        group = model.process_group
        if model not in seen and isinstance(group, Group) and group.size() > 1:
            seen.add(model)
            with suppress(RuntimeError):  # it has one already
                register_as_it_is(model, _Compressor(group, codec), torch.compiler.disable(_hook))

    outside_graphs = torch.compiler.disable(register)

    @functools.wraps(forward)
    def hooked(model: DistributedDataParallel, *args: Any, **keywords: Any) -> Any:
        outside_graphs(model)
        return forward(model, *args, **keywords)  # type: ignore[no-untyped-call]

    DistributedDataParallel.forward = hooked  # type: ignore[method-assign,assignment]


def _hook(compressor: "_Compressor", bucket: GradBucket) -> Future[Tensor]:
    return compressor.average(bucket)


@dataclass
class _Room:
    """For one of DDP's buckets, padded to whole blocks."""

    name: str
    parameters: list[int]
    flat: DeviceFlat
    residual: Tensor


class _Compressor:
    def __init__(self, group: Group, codec: Codec) -> None:
        self._group, self._codec = group, codec
        self._rooms: dict[int, _Room] = {}
        self._residuals: dict[int, Tensor] = {}
        """By parameter, since DDP sorts them into new buckets after its first step."""

    def average(self, bucket: GradBucket) -> Future[Tensor]:
        gradients = bucket.buffer()
        if gradients.dtype != torch.float32 or gradients.is_sparse:
            work = self._group.allreduce([gradients.div_(self._group.size())])
            return work.get_future().then(lambda done: done.value()[0])
        if not isinstance(group := self._group, NodesGroup):
            return self._exchange(gradients, self._room_for(bucket), group.calls)
        across = self._across(bucket, group.firsts, group.node_size)
        signature = f"all_reduce of {len(gradients):,} gradients"
        return future_of([group.sum_by_nodes(signature, gradients, across)], gradients, [gradients])

    def _across(
        self, bucket: GradBucket, firsts: Group | None, node_size: int
    ) -> Callable[[], Future[Tensor]]:
        """Only what leaves a node is compressed."""
        gradients, room = bucket.buffer(), self._room_for(bucket) if firsts else None

        def across() -> Future[Tensor]:
            assert firsts is not None
            assert room is not None
            return self._exchange(gradients.div_(node_size), room, firsts.calls)

        return across

    def _exchange(self, gradients: Tensor, room: _Room, calls: Calls) -> Future[Tensor]:
        flat, whole = room.flat, ByteRange(size=room.flat.span.size)
        message = calls.message(f"all_reduce of {len(gradients):,} gradients", whole, whole)
        message.reduction, message.residual = "AVG", f"{message.channel.name} {room.name}"
        pieces, grain = self._cut(flat)
        encodings = [concurrent.futures.Future[Arrival]() for _ in pieces]
        given = [Given(*each) for each in zip(pieces, map(_awaiting, encodings), strict=True)]
        calls.link.start(collective := Collective(message, whole.size, given, flat, _leave, grain))
        for piece, encoding in zip(pieces, encodings, strict=True):  # each leaves at once
            encoding.set_result(self._encode(gradients, room, piece))
        mean = flat.regions[0][: len(gradients)]
        return future_of([collective.future], mean, [mean])

    def _cut(self, flat: DeviceFlat) -> tuple[list[Bucket], int]:
        """The pieces that are encoded together, and the grain at which those can be cut."""
        size, grain = flat.span.size, CUT_ALIGNMENT
        stride = flat.device.bucket_bytes or _BYTES_IN_CACHE
        if not isinstance(self._codec, Dense):
            stride = grain = min(-(-size // (_TOPK_GRAINS * grain)) * grain, BUCKET_BYTES)
        starts = range(0, size, stride)
        return [Bucket(at, min(stride, size - at), self._codec) for at in starts], grain

    def _encode(self, gradients: Tensor, room: _Room, piece: Bucket) -> Arrival:
        own, device = slice(piece.offset // 4, (piece.offset + piece.size) // 4), room.flat.device
        values, residual = gradients[own], room.residual[own]
        if short := len(residual) - len(values):
            values = nn.functional.pad(values, (0, short))
        data = device.kernels.encode(self._codec, values, residual)
        residual.nan_to_num_(0, 0, 0)  # a step that overflows is skipped, and must leave nothing
        return device.download(data)

    def _room_for(self, bucket: GradBucket) -> _Room:
        parameters, gradients = bucket.parameters(), bucket.buffer()
        room, ids = self._rooms.get(bucket.index()), list(map(id, parameters))
        if room is None or room.parameters != ids:
            size = -(-gradients.nbytes // CUT_ALIGNMENT) * CUT_ALIGNMENT
            flat = DeviceFlat(Span.of_one("F32", size), device_of(gradients))
            name = str(next(self._group.room_numbers))
            room = self._rooms[bucket.index()] = _Room(name, ids, flat, flat.regions[0].clone())
            owns = room.residual[: len(gradients)].split([p.numel() for p in parameters])
            for key, own in zip(ids, owns, strict=True):
                self._residuals[key] = own.copy_(self._residuals.get(key, own))
        return room


def _awaiting(encoding: concurrent.futures.Future[Arrival]) -> Arrival:
    return lambda: encoding.result()()


def _leave(result: Tensor) -> None:
    """DDP takes the mean from where it has landed."""
