"""What one push has delivered of a shard's share of the gradient, in the form that it came in."""

from bisect import bisect_right, insort

from torch import Tensor

from rainband.tensors.chunks import Encoded
from rainband.tensors.layout import CUT_ALIGNMENT

CELL = CUT_ALIGNMENT
"""A set of ranges is held as an int, with a bit for each cell of this many bytes."""

Values = Tensor | Encoded


class Delivery:
    def __init__(self) -> None:
        self.cells = 0
        self._starts: list[int] = []
        self._chunks: dict[int, Values] = {}

    def add(self, start: int, values: Values) -> None:
        """What overlaps an earlier chunk is left out; the inbox refuses such a push."""
        size = values.nbytes if isinstance(values, Tensor) else 4 * values.count
        if (new := cells_of(start, start + size)) and not new & self.cells:
            self._chunks[start] = values
            insort(self._starts, start)
            self.cells |= new

    def start_of(self, offset: int) -> int:
        """Of the chunk that has this byte."""
        return self._starts[bisect_right(self._starts, offset) - 1]

    def between(self, start: int, stop: int) -> Values:
        """They must lie in one chunk."""
        values = self._chunks[first := self.start_of(start)]
        width = values.element_size() if isinstance(values, Tensor) else 4
        low, high = (start - first) // width, (stop - first) // width
        return values[low:high] if isinstance(values, Tensor) else values.cut(low, high)

    def leave_inbox(self) -> None:
        """Copies what lies there, or in the worker's memory. Encoded chunks have their own."""
        for start, values in self._chunks.items():
            self._chunks[start] = values.clone() if isinstance(values, Tensor) else values


def cells_of(start: int, stop: int) -> int:
    return ((1 << (stop - start) // CELL) - 1) << start // CELL
