"""Whether the workers hold the same weights after each step, and whose stand if they do not.

Like hardware gives the same bits, so there any difference is a fault. Unlike hardware drifts apart
by rounding, which is put right now and then, and is nobody's fault.
"""

import math
from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from rainband.job.position import RunPosition
from rainband.v1.shard_pb2 import Checksum

ALIKE, ROUNDING, GROSS = 1e-4, 1e-3, 5e-2
"""Shares of a tensor's norm: the most on like hardware; and on unlike, now and then, and ever."""
ROUNDING_STEPS = 50
_SUM_ROUNDING = 1e-6
"""Of a sum, whose terms another number of threads adds in another order."""
_KEPT_VOTES = 4


@dataclass(frozen=True)
class Dissent:
    seats: Sequence[int]
    """Those whose weights do not stand. With no majority, all who have spoken."""
    tensor: int
    """The first that differs."""
    is_rounding: bool = False
    has_majority: bool = True


@dataclass(eq=False)
class _Group:
    """The seats whose weights are alike."""

    values: Sequence[float]
    seats: list[int]

    @property
    def is_finite(self) -> bool:
        return all(map(math.isfinite, self.values))

    @property
    def rank(self) -> tuple[int, bool, int]:
        return len(self.seats), self.is_finite, -min(self.seats)


@dataclass
class _Vote:
    groups: list[_Group] = field(default_factory=list)
    spoken: set[int] = field(default_factory=set)
    hardware: set[int] = field(default_factory=set)
    standard: _Group | None = None
    known: dict[bytes, _Group] = field(default_factory=dict)
    """By each checksum that has come, so that a repeat costs no comparing."""

    @property
    def is_uniform(self) -> bool:
        return len(self.hardware) == len(self.known) == 1 and len(self.groups[0].seats) > 1


class Agreement:
    def __init__(self, position: RunPosition, last_step: int) -> None:
        """`position` is the run's, which tells later generations that hardware has differed."""
        self._position, self._last_step = position, last_step
        self._votes: dict[int, _Vote] = {}

    def add(self, step: int, seat: int, checksum: Checksum | None) -> bool:
        """A seat with no checksum abstains. False for a repeat."""
        before = self._votes.get(step - 1)
        if step not in self._votes and before and before.groups and before.is_uniform:
            self._position.is_mixed = False
        vote = self._votes.setdefault(step, _Vote())
        if len(self._votes) > _KEPT_VOTES:
            del self._votes[min(self._votes)]
        if seat in vote.spoken:
            return False
        if checksum:
            vote.hardware.add(checksum.hardware)
            self._position.is_mixed |= len(vote.hardware) > 1
            group = vote.known.get(checksum.values)
            if group is None or group not in vote.groups:
                values = array("f", checksum.values)
                group = vote.known[checksum.values] = self._group_of(values, vote, step)
            group.seats.append(seat)
        vote.spoken.add(seat)
        return True

    def withdraw(self, seat: int) -> None:
        """It has been outvoted once, which accounts for whatever else it has said."""
        for vote in self._votes.values():
            for group in vote.groups:
                group.seats = [each for each in group.seats if each != seat]
            vote.groups = [group for group in vote.groups if group.seats or group is vote.standard]

    def is_split(self, step: int) -> bool:
        return step in self._votes and len(self._votes[step].groups) > 1

    def is_settled(self, step: int, voters: Collection[int]) -> bool:
        """Whether those `voters` that have yet to speak could no longer change the outcome."""
        vote = self._votes.get(step, _Vote())
        silent, sizes = len(set(voters) - vote.spoken), [len(group.seats) for group in vote.groups]
        return bool(vote.standard) or not silent or 2 * max(sizes, default=0) > sum(sizes) + silent

    def dissent(self, step: int, voters: Collection[int]) -> Dissent | None:
        """Each is given once, as soon as it is certain."""
        if not (self.is_split(step) and self.is_settled(step, voters)):
            return None
        vote = self._votes[step]
        best = vote.standard or max(vote.groups, key=lambda group: group.rank)
        others = [group for group in vote.groups if group is not best]
        odd = [seat for group in others for seat in group.seats]
        tensor = self._first_difference(best.values, others[0].values, self._tolerance(step))
        is_rounding = self._position.is_mixed and all(
            self._first_difference(best.values, group.values, GROSS) is None for group in others
        )
        rivals = sum(len(group.seats) for group in others if group.is_finite)
        stands = bool(vote.standard) or is_rounding or len(best.seats) > rivals
        vote.standard, vote.groups = best, [best]
        return Dissent(
            odd if stands else sorted(best.seats + odd), tensor or 0, is_rounding, stands
        )

    def _group_of(self, values: Sequence[float], vote: _Vote, step: int) -> _Group:
        for group in vote.groups:
            if self._first_difference(group.values, values, self._tolerance(step)) is None:
                return group
        vote.groups.append(_Group(values, []))
        return vote.groups[-1]

    def _tolerance(self, step: int) -> float:
        if not self._position.is_mixed:
            return ALIKE
        return ROUNDING if step % ROUNDING_STEPS == 0 or step == self._last_step else GROSS

    def _first_difference(
        self, ours: Sequence[float], theirs: Sequence[float], tolerance: float
    ) -> int | None:
        if ours == theirs:
            return None
        count = len(ours) // 2
        for index in range(count):
            pairs = [(ours[at], theirs[at]) for at in (index, count + index)]
            sums, norms = ([abs(x) for x in pair if math.isfinite(x)] or [0] for pair in pairs)
            allowed = tolerance * max(norms) + _SUM_ROUNDING * max(sums)
            # A long tensor's norm depends too much on how the hardware adds it up.
            for one, other in pairs[:1] if self._position.is_mixed else pairs:
                if not abs(one - other) <= allowed and (math.isfinite(one) or math.isfinite(other)):
                    return index
        return None
