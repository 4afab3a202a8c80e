"""When workers' weights differ: who is named, who is suspended, and when the run fails."""

from collections import deque

from rainband.text import abridged, listed
from rainband_ps.decide.on_workers.agreement import Dissent
from rainband_ps.decide.phases import Phases
from rainband_ps.decide.run import Run

MOST_TIMES = 3
_NOTICES = 16
_ADVICE = (
    "code that changes the model or its rate between batches must run on every worker, not only on "
    "the lead, and go by no one worker's batches or clock; if it does, a machine is faulty"
)


class Outvoted:
    def __init__(self, run: Run, phases: Phases) -> None:
        self._run, self._phases = run, phases
        self.names: dict[int, str] = {}
        """Of the workers, by seat."""
        self._cases: list[int] = []
        """The seat of each, or 0 for the lead, whose code may be meant to differ."""
        self._step = -1
        self.notices: deque[str] = deque(maxlen=_NOTICES)

    def note(self, dissent: Dissent, step: int) -> None:
        run, phases, lead = self._run, self._phases, self._run.lead
        names = abridged(listed([self.names[seat] for seat in dissent.seats]), 200)
        where = f"after step {step:,}, first in {run.blueprint.parameters[dissent.tensor].name}"
        if not dissent.has_majority:
            phases.fail(f"{names} hold different weights {where}, with no majority; {_ADVICE}")
            return
        odd = f"the weights of {names} differ from the others' {where}"
        if step != self._step:  # all that one step brings to light is one case
            is_lead = lead.is_minded and lead.seat in dissent.seats
            self._step, self._cases = step, [*self._cases, 0 if is_lead else dissent.seats[0]]
        if len(self._cases) < MOST_TIMES:
            self.notices.append(f"{odd}; the majority's stand, and replace them")
        elif self._cases[0] and len(set(self._cases)) == 1:
            run.referee.unsound[self._cases[0]] = f"its weights keep differing, last {where}"
            self._cases = []
        else:
            phases.fail(f"{odd}, and that keeps happening; {_ADVICE}")
