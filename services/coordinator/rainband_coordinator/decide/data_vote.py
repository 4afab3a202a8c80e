"""Which data a run is about, when its workers do not all see the same.

Workers that see the same data form a group. The first group is the run's own, and its workers
train. Any other trainer is held until its group has lost, won or tied.
"""

import enum
from collections.abc import Sequence

from rainband.text import counted, listed
from rainband_coordinator.decide.records import DataGroup, DataView, Run

TOLERANCE = 0.03
"""Of each number of a view's statistics. Unlike CPUs and image decoders stay far below it."""
_NOUNS = ("training", "held-out")


class Outcome(enum.Enum):
    AGREES = enum.auto()
    UNCONFIRMED = enum.auto()
    """Its data may be random. If so, another trainer on the same worker will see other data yet."""
    OPEN = enum.auto()
    TIED = enum.auto()
    LOST = enum.auto()
    WON = enum.auto()


class DataVote:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.views: dict[int, DataView] = {}
        """By seat, while it is held."""
        self._asked_again: set[str] = set()

    def hear(self, seat: int, view: DataView) -> bool:
        """False if that is no news."""
        run = self._run
        if seat in self.views or seat not in run.seats or not run.seats[seat].held:
            return False
        name, self.views[seat] = run.seats[seat].name, view
        old = next((group for group in run.data_groups if name in group.names), None)
        if name in self._asked_again and old and old is not self._find(view):
            self._compare_lengths_only()
        self._asked_again.discard(name)
        group = self._find(view)
        if group is None:
            run.data_groups.append(group := DataGroup(view=view))
        group.reports += 1
        group.is_early |= run.seats[seat].is_early
        for each in run.data_groups:
            each.names = [other for other in each.names if other != name]
        group.names.append(name)
        run.data_groups[1:] = [each for each in run.data_groups[1:] if each.names]
        return True

    def ask_again(self, seat: int) -> None:
        self._asked_again.add(self._run.seats[seat].name)

    def group_of(self, seat: int) -> DataGroup:
        group = self._find(self.views[seat])
        assert group is not None
        return group

    def outcome(self, seat: int, undecided: int) -> Outcome:
        """`undecided` workers have yet to say what they see."""
        own, rival = self._run.data_groups[0], self.group_of(seat)
        if rival is own:
            return Outcome.AGREES
        if rival.view.samples == own.view.samples and rival.reports == 1:
            return Outcome.UNCONFIRMED
        margin = len(rival.names) - len(own.names)
        more = sum(rival.view.samples) - sum(own.view.samples)
        # Once training has begun, newcomers must have a case: more samples, or more votes.
        has_case = rival.is_early or more > 0 or (more == 0 and margin > 0)
        if margin + undecided < 0 or not has_case:
            return Outcome.LOST
        if margin > undecided:
            return Outcome.WON
        return Outcome.OPEN if undecided else Outcome.TIED

    def promote(self, group: DataGroup) -> None:
        self._run.data_groups.sort(key=lambda each: each is not group)

    def _find(self, view: DataView) -> DataGroup | None:
        alike = (group for group in self._run.data_groups if group.view.samples == view.samples)
        is_random = self._run.has_random_data
        return next((c for c in alike if is_random or not _unlike(c.view, view)), None)

    def _compare_lengths_only(self) -> None:
        run, groups = self._run, self._run.data_groups
        run.has_random_data, run.data_groups = True, []
        for group in groups:
            if first := self._find(group.view):
                first.names += group.names
            else:
                run.data_groups.append(group)


def difference(one: DataGroup, other: DataGroup) -> str:
    """Both sides, in a sentence."""
    for noun, ours, theirs in zip(_NOUNS, one.view.samples, other.view.samples, strict=True):
        if ours != theirs:
            samples = counted(ours, f"{noun} sample")
            return f"{_sees(one.names)} {samples}, and {_sees(other.names)} {theirs:,}"
    index = _unlike(one.view, other.view)[0]
    samples = counted(one.view.samples[index], f"{_NOUNS[index]} sample")
    return f"{_sees(one.names)} {samples}, and {_sees(other.names)} as many with other contents"


def _sees(names: Sequence[str]) -> str:
    if not names:
        return "the run began with"
    return f"{listed(names)} {'sees' if len(names) == 1 else 'see'}"


def _unlike(one: DataView, other: DataView) -> list[int]:
    """The datasets whose contents differ. One that could not be read is like any other."""
    return [
        index
        for index, (ours, theirs) in enumerate(zip(one.statistics, other.statistics, strict=True))
        if ours
        and theirs
        and (
            len(ours) != len(theirs)
            or any(abs(a - b) > TOLERANCE for a, b in zip(ours, theirs, strict=True))
        )
    ]
