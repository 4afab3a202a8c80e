"""A worker's flat buffers: the things that are pushed from and pulled into."""

import threading
import weakref
from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor

from rainband.tensors.flat import Flat, bytes_of
from rainband.tensors.layout import Span
from rainband.tensors.shared_memory import Segment
from rainband.trainer.device.device import Arrival, Device


class DeviceFlat(Flat):
    """`raw` is on the device, and `host` on the host; on a CPU they are one and the same.

    With `shared`, the host's side lies where servers on this host can read and write it.
    """

    def __init__(
        self, span: Span, device: Device, shared: bool = False, is_zeroed: bool = True
    ) -> None:
        self.device, self.span = device, span
        self.segment: Segment | None = None
        self._host: Tensor | None = None
        self._lock = threading.Lock()
        if shared:
            with suppress(OSError):  # then it travels as chunks
                self.segment = Segment(span.size)
        if self.segment:
            self._host = torch.frombuffer(self.segment.memory, dtype=torch.uint8)
            self._pin()
        raw = self.host if not device.staged else device.empty_bytes(span.size)
        if is_zeroed and (device.staged or not self.segment):  # a segment's new pages are zero
            raw.zero_()
        super().__init__(span, raw)

    @property
    def host(self) -> Tensor:
        """A buffer that only ever travels encoded never needs it."""
        with self._lock:
            if self._host is None:
                self._host = self.device.host_bytes(self.span.size)
            return self._host

    @cached_property
    def memory(self) -> memoryview:
        return bytes_of(self.host)

    def download(self, start: int, size: int) -> Arrival:
        return self.device.download(self.raw[start : start + size], self.host[start : start + size])

    def upload(self, start: int, size: int) -> None:
        self.device.upload(self.host[start : start + size], self.raw[start : start + size])

    def shut_out_servers(self) -> None:
        """A server that we have given up on may wake later and finish a write. Loses the values."""
        if self.segment:
            self._unpin()
            self.segment.renew()
            self._pin()

    def _pin(self) -> None:
        """Until this buffer is dropped, at the latest, which is before its memory is unmapped."""
        self._unpin = weakref.finalize(self, self.device.pin(self.host))
        self._unpin.atexit = False
