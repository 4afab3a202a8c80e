"""A few numbers for each parameter, by which shard 0 sees whether the workers' weights agree."""

import platform
import zlib
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from rainband.tensors.flat import bytes_of
from rainband.trainer.device.device import Device
from rainband.v1.shard_pb2 import Checksum

_ROUNDING = 1e-4
"""Of a tensor's norm. A machine's GPUs need not be alike."""


@torch.no_grad()
def start_checksum(parameters: Sequence[Tensor], device: Device) -> Callable[[], Checksum]:
    """It is worked out on the device. The function waits for it, and may be called again."""
    real = [torch.view_as_real(each) if each.is_complex() else each for each in parameters]
    sums = [each.sum(dtype=torch.float32) for each in real]
    values = torch.stack([*sums, *torch._foreach_norm(real, 2)]).float()
    arrival = device.download(values.view(torch.uint8))
    hardware = _hardware(device.torch, torch.get_num_threads())
    return cache(lambda: Checksum(values=bytes(bytes_of(arrival())), hardware=hardware))


def first_difference(one: bytes, other: bytes, sizes: Sequence[int]) -> int | None:
    """Between two checksums' values, beyond rounding: the number of a tensor of those sizes."""
    if one == other or not (one and other):
        return None
    ours, theirs = (np.frombuffer(each, np.float32).reshape(2, -1) for each in (one, other))
    room = _ROUNDING * ours[1] * np.stack([np.sqrt(sizes), np.ones(len(sizes))])
    are_alike = np.isclose(ours, theirs, 0, room, equal_nan=True).all(0)
    return None if are_alike.all() else int(are_alike.argmin())


@cache
def _hardware(device: torch.device, threads: int) -> int:
    """All that may change how an optimizer's arithmetic rounds."""
    cpu = platform.machine(), torch.backends.cpu.get_cpu_capability(), threads
    kind = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu
    return zlib.crc32(repr((torch.__version__, kind)).encode())
