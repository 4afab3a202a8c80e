"""Which data a run is about, when its workers do not all see the same.

Workers that see the same data form a camp. The first camp is the run's own, and its workers train.
Any other trainer is held until its camp has lost, won or tied.
"""

import enum
from collections.abc import Sequence

from rainband.text import counted, listed
from rainband_coordinator.decide.records import Camp, Run, View

TOLERANCE = 0.03
"""Of each number in a fingerprint. Unlike CPUs and image decoders stay far below it."""
_NOUNS = ("training", "held-out")


class Outcome(enum.Enum):
    AGREES = enum.auto()
    UNCONFIRMED = enum.auto()
    """Its data may be random. If so, another trainer on the same worker will see other data yet."""
    OPEN = enum.auto()
    TIED = enum.auto()
    LOST = enum.auto()
    WON = enum.auto()


class Census:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.views: dict[int, View] = {}
        """By seat, while it is held."""
        self._asked_again: set[str] = set()

    def hear(self, seat: int, view: View) -> bool:
        """False if that is no news."""
        run = self._run
        if seat in self.views or seat not in run.seats or not run.seats[seat].held:
            return False
        name, self.views[seat] = run.seats[seat].name, view
        old = next((camp for camp in run.camps if name in camp.names), None)
        if name in self._asked_again and old and old is not self._find(view):
            self._compare_lengths_only()
        self._asked_again.discard(name)
        camp = self._find(view)
        if camp is None:
            run.camps.append(camp := Camp(view=view))
        camp.reports += 1
        camp.is_early |= run.seats[seat].is_early
        for each in run.camps:
            each.names = [other for other in each.names if other != name]
        camp.names.append(name)
        run.camps[1:] = [each for each in run.camps[1:] if each.names]
        return True

    def ask_again(self, seat: int) -> None:
        self._asked_again.add(self._run.seats[seat].name)

    def camp_of(self, seat: int) -> Camp:
        camp = self._find(self.views[seat])
        assert camp is not None
        return camp

    def outcome(self, seat: int, undecided: int) -> Outcome:
        """`undecided` workers have yet to say what they see."""
        own, rival = self._run.camps[0], self.camp_of(seat)
        if rival is own:
            return Outcome.AGREES
        if rival.view.samples == own.view.samples and rival.reports == 1:
            return Outcome.UNCONFIRMED
        lead = len(rival.names) - len(own.names)
        more = sum(rival.view.samples) - sum(own.view.samples)
        # Once training has begun, newcomers must have a case: more samples, or more votes.
        has_case = rival.is_early or more > 0 or (more == 0 and lead > 0)
        if lead + undecided < 0 or not has_case:
            return Outcome.LOST
        if lead > undecided:
            return Outcome.WON
        return Outcome.OPEN if undecided else Outcome.TIED

    def promote(self, camp: Camp) -> None:
        self._run.camps.sort(key=lambda each: each is not camp)

    def _find(self, view: View) -> Camp | None:
        alike = (camp for camp in self._run.camps if camp.view.samples == view.samples)
        is_random = self._run.has_random_data
        return next((c for c in alike if is_random or not _unlike(c.view, view)), None)

    def _compare_lengths_only(self) -> None:
        run, camps = self._run, self._run.camps
        run.has_random_data, run.camps = True, []
        for camp in camps:
            if first := self._find(camp.view):
                first.names += camp.names
            else:
                run.camps.append(camp)


def difference(one: Camp, other: Camp) -> str:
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


def _unlike(one: View, other: View) -> list[int]:
    """The datasets whose contents differ. One that could not be read is like any other."""
    return [
        index
        for index, (ours, theirs) in enumerate(zip(one.prints, other.prints, strict=True))
        if ours
        and theirs
        and (
            len(ours) != len(theirs)
            or any(abs(a - b) > TOLERANCE for a, b in zip(ours, theirs, strict=True))
        )
    ]
