"""Gets the chunks that arrive onto the device, with one copy and one kernel for many of them."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from rainband.tensors.chunks import Encoded
from rainband.tensors.codecs import BLOCK
from rainband.tensors.layout import Span
from rainband.trainer.device.device import Device
from rainband.trainer.device.flat import DeviceFlat


@dataclass(frozen=True, slots=True)
class Arrived:
    """Bytes of a flat buffer. Unless they are `encoded`, they are in its host's side already."""

    start: int
    size: int
    encoded: Encoded | None = None
    add: bool = False

    def leads_to(self, other: "Arrived") -> bool:
        """Whether the two can be treated as one."""
        if (self.start + self.size, self.add) != (other.start, other.add):
            return False
        if not (self.encoded and other.encoded):
            return self.encoded is other.encoded
        return self.encoded.codec is other.encoded.codec and self.encoded.count % BLOCK == 0


class Landing:
    """Any thread may call it."""

    def __init__(self, flat: DeviceFlat) -> None:
        self.flat = flat
        self._waiting: list[Arrived] = []
        self._size, self._has_uploaded = 0, False
        self._lock = threading.Lock()
        self._uploading = threading.Lock()
        """Uploads begin in order. The other threads go on reading meanwhile."""

    def add(self, arrived: Arrived) -> None:
        """It never waits for the device, which may be busy with a backward pass."""
        if self.flat.device.staged:
            with self._lock:
                self._waiting.append(arrived)
                self._size += arrived.size
                is_enough = self._size >= self.flat.device.bucket_bytes
            if is_enough and self._uploading.acquire(blocking=False):
                try:
                    self._start_uploads()
                finally:
                    self._uploading.release()
        elif arrived.encoded:
            arrived.encoded.decode(self._values(arrived.start, arrived.size), arrived.add)

    def add_shared(self, span: Span) -> None:
        """Stripes that a server has written. With the other servers', they make one copy."""
        with self._lock:
            regions = span.regions if self.flat.device.staged else ()
            self._waiting += [Arrived(region.origin, region.size) for region in regions]

    def flush(self) -> bool:
        """Starts the rest on its way to the device. False if nothing has come since the last."""
        with self._uploading:
            self._start_uploads()
            has_uploaded, self._has_uploaded = self._has_uploaded, False
        return has_uploaded

    def _start_uploads(self) -> None:
        with self._lock:
            waiting, self._waiting, self._size = self._waiting, [], 0
        if waiting:
            self._has_uploaded = True
            with self.flat.device.uploading():
                for run in _runs(waiting):
                    self._upload(run)

    def _upload(self, run: Sequence[Arrived]) -> None:
        first, device = run[0], self.flat.device
        size = run[-1].start + run[-1].size - first.start
        if first.encoded is None:
            self.flat.upload(first.start, size)
            return
        chunks = [(arrived.start - first.start, arrived.encoded) for arrived in run]
        out, parts = self._values(first.start, size), [(e.data, e.count) for _, e in chunks if e]
        if codec := first.encoded.codec:
            codec.join(parts, data := device.host_bytes(codec.size(len(out))))
            device.kernels.decode(codec, device.upload(data), out, first.add)
            return
        places = [e.positions + at // 4 for at, e in chunks if e and e.positions is not None]
        positions, values = _uploaded(places, device), _uploaded([v for v, _ in parts], device)
        Encoded(len(out), values, positions=positions).decode(out, first.add)

    def _values(self, start: int, size: int) -> Tensor:
        return self.flat.raw[start : start + size].view(torch.float32)


def _runs(arrivals: list[Arrived]) -> list[list[Arrived]]:
    ordered = sorted(arrivals, key=lambda arrived: arrived.start)
    if any(one.start + one.size > other.start for one, other in pairwise(ordered)):
        ordered = arrivals  # a mean has been worked out again, and the later chunks must win
    runs = [ordered[:1]]
    for one, other in pairwise(ordered):
        runs[-1].append(other) if one.leads_to(other) else runs.append([other])
    return runs


def _uploaded(parts: list[Tensor], device: Device) -> Tensor:
    size = sum(part.nbytes for part in parts)
    joined = device.host_bytes(size).view(parts[0].dtype) if size else parts[0]
    return device.upload(torch.cat(parts, out=joined) if size else joined)
