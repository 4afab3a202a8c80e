"""Where one session's push is staged. A session has room for one, which bounds memory."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from rainband import wire
from rainband.errors import SpecError
from rainband.flat import Flat
from rainband.layout import Span

_MAX_PARTS = 12
_MAX_GAPS = 100_000


@dataclass(frozen=True)
class Staged:
    sequence: int
    flats: Mapping[str, Flat] = field(default_factory=dict)
    extras: bytes = b""


class Inbox:
    """`span_of` gives the span of each part that a push may have, and None for other names."""

    def __init__(self, span_of: Callable[[str], Span | None], max_extras: int) -> None:
        self._span_of = span_of
        self._max_extras = max_extras
        self._flats: dict[str, Flat] = {}
        self._extras = bytearray()
        self._written: dict[str, list[tuple[int, int]]] = {}
        self.staged: Staged | None = None
        """Set from the moment a push is whole until the shard is through with it."""

    def write(self, part: str, offset: int, data: memoryview) -> None:
        if self.staged is not None:
            raise SpecError("a chunk came while the last push was still staged")
        end = offset + len(data)
        if part == wire.EXTRAS:
            if offset != len(self._extras) or end > self._max_extras:
                raise SpecError(f"{part} must come in order, and within {self._max_extras} bytes")
            self._extras += data
        else:
            memory = self._flat(part).memory
            if end > len(memory):
                raise SpecError(f"a chunk ends at byte {end} of {part}, which has {len(memory)}")
            memory[offset:end] = data
        written = self._written.setdefault(part, [])
        if len(written) >= _MAX_GAPS:
            raise SpecError(f"{part} came in too many chunks")
        written.append((offset, end))

    def seal(self, sequence: int, parts: Iterable[tuple[str, int]]) -> Staged:
        """Checks that the chunks since the last push make up exactly these parts."""
        written, self._written = self._written, {}
        extras, self._extras = bytes(self._extras), bytearray()
        flats = {}
        for part, size in parts:
            if part != wire.EXTRAS:
                flats[part] = self._flat(part)
            expected = len(extras) if part == wire.EXTRAS else flats[part].span.size
            if size != expected:
                raise SpecError(f"{part} has {expected} bytes on this shard, not {size}")
            if not _tile(written.pop(part, []), size):
                raise SpecError(f"the chunks of {part} do not cover its {size} bytes exactly once")
        if written:
            raise SpecError(f"the push does not declare its part {next(iter(written))}")
        return Staged(sequence, flats, extras)

    def _flat(self, part: str) -> Flat:
        if part not in self._flats:
            span = self._span_of(part)
            if span is None or len(self._flats) >= _MAX_PARTS:
                raise SpecError(f"this run's pushes have no part {part[:80]!r}")
            self._flats[part] = Flat(span)
        return self._flats[part]


def _tile(ranges: list[tuple[int, int]], size: int) -> bool:
    reached = 0
    for start, end in sorted(ranges):
        if start != reached:
            return False
        reached = end
    return reached == size
