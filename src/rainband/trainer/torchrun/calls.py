"""Makes a collective of the tensors that a script has given, and says where it called from."""

import inspect
import os
import threading
from collections.abc import Sequence
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import distributed_c10d
from torch.futures import Future

from rainband.errors import ModelError
from rainband.tensors.chunks import Bucket
from rainband.tensors.layout import Span
from rainband.tensors.reductions import can_reduce
from rainband.trainer.device.device import Device, Gpu, open_device
from rainband.trainer.device.flat import DeviceFlat
from rainband.trainer.torchrun.collective import Collective, Given
from rainband.trainer.torchrun.link import Link
from rainband.v1 import shard_pb2 as pb
from rainband.v1.node_pb2 import ByteRange

_NEVER_WAIT = ("isend", "irecv", "batch_isend_irecv")


class Part(NamedTuple):
    """Tensors that lie back to back in a collective's buffer, from this byte on."""

    tensors: Sequence[Tensor] = ()
    offset: int = 0

    @property
    def range(self) -> ByteRange:
        return ByteRange(offset=self.offset, size=size_of(self.tensors))


class Calls:
    """Those of one channel. `folder` holds the script's code."""

    def __init__(self, link: Link, channel: pb.Channel, timeout: timedelta, folder: Path) -> None:
        self.link, self._channel, self._timeout, self._folder = link, channel, timeout, folder

    def between(self, name: str, ranks: Sequence[int]) -> "Calls":
        """Another channel, for some of this one's ranks, by their places in it."""
        own = self._channel
        channel = pb.Channel(name=f"{own.name} {name}", ranks=[own.ranks[rank] for rank in ranks])
        return Calls(self.link, channel, self._timeout, self._folder)

    @property
    def name(self) -> str:
        return self._channel.name

    def within(self, timeout: timedelta) -> "Calls":
        return Calls(self.link, self._channel, timeout, self._folder)

    def start(
        self, signature: str, size: int, gives: Part, wants: Part, reduction: str = ""
    ) -> Future[None]:
        """The buffer has `size` bytes. The future is done once what it `wants` is filled."""
        tensors = [*gives.tensors, *wants.tensors]
        _check(signature, tensors, reduction)
        if len(self._channel.ranks) == 1:
            return copy_locally(gives.tensors, wants.tensors)
        message = self.message(signature, gives.range, wants.range)
        if reduction:
            message.reduction, message.dtype = reduction, name_of(tensors[0].dtype)
        device, given, offset = device_of(tensors[0] if tensors else None), [], gives.offset
        with torch.inference_mode(False):  # since other threads will write to it
            result = DeviceFlat(Span.of_one("U8", message.wants.size), device, is_zeroed=False)
            # Even with nothing to give, it must follow the work that the device has in hand.
            for data in map(_bytes, gives.tensors or [result.raw[:0]]):
                given.append(Given(Bucket(offset, len(data), None), device.download(data)))
                offset += len(data)
        collective = Collective(message, size, given, result, partial(_fill, wants.tensors))
        self.link.start(collective)
        return collective.future

    def message(self, signature: str, gives: ByteRange, wants: ByteRange) -> pb.Collective:
        function, place, is_awaited = self._caller()
        return pb.Collective(
            channel=self._channel,
            signature=signature,
            call=f"{function or signature.partition(' ')[0]}(){place}",
            gives=gives,
            wants=wants,
            timeout_seconds=self._timeout.total_seconds(),
            is_awaited=is_awaited and threading.current_thread() is threading.main_thread(),
        )

    def _caller(self) -> tuple[str, str, bool]:
        """The function of `torch.distributed`, the script's own line, and whether that waits."""
        function, is_awaited, frame = "", False, inspect.currentframe()
        own = f"{self._folder}{os.sep}"
        while frame and not (file := frame.f_code.co_filename).startswith(own):
            if file == distributed_c10d.__file__ and not frame.f_code.co_name.startswith("_"):
                function = frame.f_code.co_name
                is_awaited = not (function in _NEVER_WAIT or frame.f_locals.get("async_op"))
            frame = frame.f_back
        place = f" at {file.removeprefix(own)}:{frame.f_lineno}" if frame else ""
        return function, place.encode(errors="backslashreplace").decode(), is_awaited


def size_of(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def device_of(tensor: Tensor | None) -> Device:
    return _open(tensor.device if tensor is not None else torch.device("cpu"))


def copy_locally(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> Future[None]:
    """What a collective comes to where a rank has only itself to hear from."""
    for source, target in zip(sources, targets, strict=False):  # a broadcast wants nothing
        if source is not target:
            _fill([target], _bytes(source))
    future: Future[None] = Future()
    future.set_result(None)
    return future


@cache
def _open(device: torch.device) -> Device:
    return Gpu(str(device)) if device.type == "cuda" else open_device(False)


def _check(signature: str, tensors: Sequence[Tensor], reduction: str) -> None:
    for tensor in tensors:
        if tensor.layout != torch.strided or tensor.device.type not in ("cpu", "cuda"):
            raise ModelError(
                f"{signature} has a {tensor.layout} tensor on {tensor.device}; it takes dense "
                "tensors on the CPU or a CUDA device"
            )
    if reduction and not can_reduce(reduction, tensors[0].dtype):
        raise ModelError(
            f"Rainband's process group has no ReduceOp.{reduction} for {name_of(tensors[0].dtype)}"
        )


def _bytes(tensor: Tensor) -> Tensor:
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _fill(tensors: Sequence[Tensor], data: Tensor) -> None:
    """Through `.data`, since autograd does not count what a collective writes as a change."""
    for tensor, own in zip(tensors, data.split([t.nbytes for t in tensors]), strict=True):
        if len(own):
            tensor.data.copy_(own.view(tensor.dtype).view(tensor.shape))
