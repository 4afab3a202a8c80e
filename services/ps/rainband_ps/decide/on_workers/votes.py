"""Puts the workers' checksums to the vote, and acts on the outcome."""

from rainband.v1 import shard_pb2 as pb
from rainband_ps.decide.on_workers.agreement import Agreement
from rainband_ps.decide.on_workers.copies import Copies, WorkerCopy
from rainband_ps.decide.on_workers.open_step import OpenStep
from rainband_ps.decide.on_workers.outvoted import Outvoted
from rainband_ps.decide.on_workers.saver import WorkerSaver
from rainband_ps.decide.on_workers.step_log import StepLog
from rainband_ps.decide.phases import Phases
from rainband_ps.decide.run import Run

_LAST_VOTE_SECONDS = 10.0
"""The result waits this long for other workers to bear it out."""


class Votes:
    def __init__(
        self,
        run: Run,
        phases: Phases,
        steps: StepLog,
        copies: Copies,
        saver: WorkerSaver,
        open_step: OpenStep,
    ) -> None:
        self._run, self._phases, self._steps = run, phases, steps
        self._copies, self._saver, self._open_step = copies, saver, open_step
        self._agreement = Agreement(run.tally.position, run.plan.total_steps)
        self.outvoted = Outvoted(run, phases)
        self._last_step, self._last_step_since = -1, 0.0
        """The step whose weights are to be the result, and since when that has waited."""
        self._result: int | None = None
        """The digest of the model that is to be evaluated and saved."""

    @property
    def is_split(self) -> bool:
        """On the weights that the open step starts from."""
        return self._agreement.is_split(self._steps.next)

    def vote(self, seat: int, state: pb.WorkerState, now: float) -> WorkerCopy:
        """Takes in where its worker is, and with what weights. A repeat changes nothing."""
        run, agreement = self._run, self._agreement
        copy = self._copies.hear(seat, state.position_json, now)
        if copy.step is not None:
            checksum = state.checksum if state.HasField("checksum") else None
            if agreement.add(copy.step, seat, checksum) and self._last_step == copy.step:
                run.news += 1  # someone is waiting for it
        for step in {self._steps.next, copy.step or 0}:
            if agreement.is_split(step) and (dissent := agreement.dissent(step, self._voters(now))):
                if not dissent.is_rounding:
                    self.outvoted.note(dissent, step)
                for odd in dissent.seats if dissent.has_majority else ():
                    self._outvote(odd)
                run.news += 1
        return copy

    def is_borne_out(self, now: float) -> bool:
        """The weights after the last step, before anything is made of them that would last."""
        step = self._steps.next
        if self._last_step != step:
            self._last_step, self._last_step_since = step, now
        is_due = now > self._last_step_since + _LAST_VOTE_SECONDS
        return (is_due or self._agreement.is_settled(step, self._voters(now))) and not self.is_split

    # Once training is over, the last pusher's whole model is the result.

    def take_digest(self, session: int, digest: int) -> None:
        self._copies.of(session).digest = digest
        if session == self._phases.last_pusher:
            self._result = digest

    def is_result(self, copy: WorkerCopy) -> bool:
        """What is evaluated must be what is saved, to the bit."""
        present = map(self._copies.of, self._run.roster.members)
        digests = {each.digest for each in present if self._steps.reaches(each.step)} - {None}
        if self._phases.last_pusher is None and self._result not in digests:
            self._result = copy.digest
        return self._result in (None, copy.digest)

    def would_lead_better(self, other: WorkerCopy, lead: WorkerCopy) -> bool:
        """A lead without the run's state would miss steps, and one exports its own model."""
        if self._steps.reaches(other.step) and not self._steps.reaches(lead.step):
            return True
        result = self._result
        return result is not None and other.digest == result and lead.digest not in (None, result)

    def _voters(self, now: float) -> list[int]:
        attendance = self._run.roster.attendance
        return [s for s in self._copies.current_seats() if not attendance.is_overdue(s, now)]

    def _outvote(self, seat: int) -> None:
        """It must take on the others' state, and nothing that it did with its own may count."""
        if copy := self._copies.by_seat.get(seat):
            copy.step, copy.digest, copy.has_drifted = None, None, True
        self._agreement.withdraw(seat)
        self._saver.distrust(seat)
        self._open_step.redo_without(seat)
