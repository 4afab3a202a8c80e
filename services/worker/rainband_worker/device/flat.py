"""A worker's flat buffers: the things that are pushed from and pulled into."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

import torch

from rainband.tensors.flat import Flat, bytes_of
from rainband.tensors.layout import Span
from rainband.tensors.shared_memory import Segment
from rainband_worker.device.device import Arrival, Device


class DeviceFlat(Flat):
    """`raw` is on the device, and `memory` on the host; on a CPU they are one and the same.

    With `shared`, the host's side lies where servers on this host can read and write it.
    """

    def __init__(self, span: Span, device: Device, shared: bool = False) -> None:
        self.device = device
        self.segment: Segment | None = None
        if shared:
            with suppress(OSError):  # then it travels as chunks
                self.segment = Segment(span.size)
        self._unpin: Callable[[], object] = lambda: None
        if self.segment:
            self._host = torch.frombuffer(self.segment.memory, dtype=torch.uint8)
            self._unpin = device.pin(self._host)
        else:
            self._host = device.host_bytes(span.size).zero_()
        on_device = torch.zeros_like(self._host, device=device.torch) if device.staged else None
        super().__init__(span, self._host if on_device is None else on_device)

    @cached_property
    def memory(self) -> memoryview:
        return bytes_of(self._host)

    def download(self, start: int, size: int) -> Arrival:
        where = slice(start, start + size)
        if not self.device.staged:
            return lambda: self.memory[where]
        return self.device.download(self.raw[where], self._host[where])

    def upload(self, start: int, size: int) -> None:
        if self.device.staged:
            where = slice(start, start + size)
            self.raw[where].copy_(self._host[where], non_blocking=True)

    def shut_out_servers(self) -> None:
        """A server that we have given up on may wake later and finish a write. Loses the values."""
        if self.segment:
            self._unpin()
            self.segment.renew()
            self._unpin = self.device.pin(self._host)
