"""Tells a failure that is bad luck from one that will only happen again."""

from dataclasses import dataclass

_FORGIVEN_SECONDS = 60.0
_MAX_DELAY_SECONDS = 30.0


@dataclass
class Strikes:
    """Of one worker in one run, or of one run's servers."""

    in_a_row: int = 0
    """Failures since the run last got any further."""
    not_before: float = 0.0
    _frontier: int = -1
    _delay: float = 0.0

    def add(self, frontier: int, now: float) -> None:
        self.in_a_row = self.in_a_row + 1 if frontier <= self._frontier else 1
        self._frontier = max(frontier, self._frontier)
        # A worker that keeps failing while others get on is tried ever more rarely.
        recent = now - self.not_before < _FORGIVEN_SECONDS and self._delay
        self._delay = min(2 * self._delay, _MAX_DELAY_SECONDS) if recent else 0.1
        self.not_before = now + self._delay
