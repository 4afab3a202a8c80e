"""A worker's flat buffers: the things that are pushed from and pulled into."""

from contextlib import suppress

import torch

from rainband.flat import Flat
from rainband.layout import Span
from rainband.segments import Segment


class Parcel(Flat):
    """With `shared`, it lies in memory that servers on this host can read and write."""

    def __init__(self, span: Span, shared: bool = False) -> None:
        self.segment: Segment | None = None
        raw = None
        if shared:
            with suppress(OSError):  # then it travels as chunks
                self.segment = Segment(span.size)
                raw = torch.frombuffer(self.segment.memory, dtype=torch.uint8)
        super().__init__(span, raw)
