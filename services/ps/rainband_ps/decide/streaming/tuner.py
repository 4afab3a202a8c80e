"""The automatic values of `diloco`: the most frequent exchange that the computing still hides."""

import math
from collections import deque
from statistics import median

from rainband.spec import Diloco
from rainband.spec.modes import AUTO_DILOCO_PERIODS
from rainband.text import counted
from rainband.v1.shard_pb2 import Transfer

_MARGIN = 1.25
"""A round lasts this many times its transfers."""
_FEWEST_EXCHANGES = 10
"""Of each fragment in a run. Busy workers are no gain if they hardly ever combine their work."""
_FEWEST_TURNS = 4
"""With fewer, a push and its pull take more than half of the period."""
_SAMPLES = 32
_NEWSWORTHY = 1.5
_QUIET_SECONDS = 30.0


class Tuner:
    def __init__(self, mode: Diloco, total_steps: int) -> None:
        self._mode = mode
        shortest, longest = AUTO_DILOCO_PERIODS
        self._shortest = max(shortest, mode.fragments, mode.delay + 1)
        self._longest = max(min(total_steps // _FEWEST_EXCHANGES, longest), self._shortest)
        self.period = mode.sync_freq or self._shortest
        self.turns = mode.fragment_count
        """The rounds in a period. If they are fewer than the fragments, each takes several."""
        self._transfers: deque[Transfer] = deque(maxlen=_SAMPLES)
        self._cursor = self._measured_rounds = 0
        self.choice = ""
        """In words. It changes only when that is worth telling."""
        self._told: tuple[int, float] | None = None

    @property
    def delay(self) -> int:
        """If automatic, the latest, after which a replica would be too far from the others."""
        return self._mode.delay or self.period // 2

    def hear(self, transfer: Transfer) -> None:
        self._transfers.append(transfer)

    def next_round(self) -> tuple[list[int], int]:
        """Its fragments and its steps."""
        count = self._mode.fragment_count
        first, stop = self._cursor, self._cursor + count // self.turns
        self._cursor = stop % count
        steps = stop * self.period // count - first * self.period // count
        return [fragment % count for fragment in range(first, stop)], steps

    def adapt(self, step_seconds: float, now: float) -> None:
        if not self._transfers:
            return
        mode = self._mode
        round_trip = median(each.round_trip_seconds for each in self._transfers)
        model_seconds = median(each.model_seconds for each in self._transfers)
        if not mode.fragments:
            count = mode.fragment_count
            is_mostly_waiting = model_seconds / count < round_trip
            self.turns = min(_FEWEST_TURNS, count) if is_mostly_waiting else count
        transfer = round_trip + model_seconds / self.turns
        needed = math.ceil(_MARGIN * max(self.turns, _FEWEST_TURNS) * transfer / step_seconds)
        wanted = min(max(needed, self._shortest), self._longest)
        # Up as soon as the margin is half used, and down only for a clear gain.
        if not (mode.sync_freq or 0.75 * self.period < wanted <= 1.1 * self.period):
            self.period = wanted
        self._measured_rounds += 1
        if self._is_news(now):
            self._told = self.period, now
            self.choice = self._describe(needed, transfer, step_seconds)

    def _is_news(self, now: float) -> bool:
        mode = self._mode
        if self._told is None:
            is_automatic = not (mode.sync_freq and mode.fragments and mode.delay)
            return is_automatic and self._measured_rounds >= self.turns
        period, told_at = self._told
        is_alike = 1 / _NEWSWORTHY < self.period / period < _NEWSWORTHY
        return not is_alike and now > told_at + _QUIET_SECONDS

    def _describe(self, needed: int, transfer: float, step_seconds: float) -> str:
        delay = self._mode.delay or min(math.ceil(2 * transfer / step_seconds), self.delay)
        text = (
            f"diloco exchanges {counted(self.turns, 'fragment')} every "
            f"{counted(self.period, 'step')}, with a delay of {counted(delay, 'step')}: a step "
            f"takes {step_seconds:.2g} s, and a fragment {transfer:.2g} s each way"
        )
        if needed > _MARGIN * self.period:
            text += f"; workers would stay busy with a mode.sync_freq of {needed:,}"
        return text
