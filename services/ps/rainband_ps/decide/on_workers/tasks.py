"""Chooses the next task of a worker that steps. It is for after the steps that it has yet to apply.

Training waits for each evaluation, which is of the workers' own weights.
"""

from dataclasses import dataclass

from rainband.v1.shard_pb2 import Work
from rainband_ps.decide.halt import Halt
from rainband_ps.decide.on_workers.copies import Copies, WorkerCopy
from rainband_ps.decide.on_workers.saver import WorkerSaver
from rainband_ps.decide.on_workers.step_log import StepLog
from rainband_ps.decide.on_workers.votes import Votes
from rainband_ps.decide.phases import Phases
from rainband_ps.decide.run import Run
from rainband_ps.decide.whole_rounds import WholeRounds


@dataclass
class Tasks:
    run: Run
    phases: Phases
    halt: Halt
    rounds: WholeRounds
    steps: StepLog
    copies: Copies
    saver: WorkerSaver
    votes: Votes

    def choose(self, session: int, now: float) -> Work | None:
        """None if the session is to wait."""
        copy, member = self.copies.of(session), self.run.member(session)
        if copy.step is None or not self.steps.reaches(copy.step):
            work = self._way_back(copy, now)
            member.is_stuck = not work and all(each.in_step for each in self.copies.current())
            return work
        member.is_stuck = False
        if self._leads_copy.leaving and not copy.leaving and self.waits_for_lead(now):
            return None  # it will apply no more steps, and the next lead must not miss one
        behind = self.steps.next - copy.step
        # One that is far behind has nothing but steps to apply, so that nobody waits for it.
        is_free = behind <= 1 or len(self.copies.current()) == 1 or self.halt.is_pause
        work = self._task(session, copy, copy.in_step and not behind, now) if is_free else None
        return work or (Work() if behind else None)

    def waits_for_lead(self, now: float) -> bool:
        """To catch up, or to hand in its files and go."""
        copy, steps = self._leads_copy, self.steps
        is_behind = copy.step is not None and steps.oldest <= copy.step < steps.next - 1
        is_going = copy.leaving and any(not each.leaving for each in self.copies.current())
        return self.run.lead.holds_up(is_behind or is_going, now)

    @property
    def _leads_copy(self) -> WorkerCopy:
        return self.copies.by_seat.get(self.run.lead.seat or 0) or WorkerCopy()

    def _way_back(self, copy: WorkerCopy, now: float) -> Work | None:
        """For a worker without the run's state: a checkpoint that the kept steps lead on from."""
        saver = self.saver
        if copy.leaving:
            return Work(leave=True)
        if not self.copies.may_join(copy, now):
            return None
        if (step := saver.loadable_step) is not None:
            copy.has_drifted, copy.loading, copy.digest = False, step, None
            self.copies.count_attempt(copy, now)
            return Work(load=saver.file)
        if not (saver.under_way or saver.is_wanted):
            saver.is_wanted = True
            self.run.news += 1
        return None

    def _task(self, session: int, copy: WorkerCopy, in_step: bool, now: float) -> Work | None:
        """A loop that is `in_step` must finish the step before its state can be saved."""
        phases, saver, is_pausing = self.phases, self.saver, self.halt.is_pause
        saver.give_up_unless_in(self.run.roster.members)
        if self._may_leave_state_to_others(copy, in_step):
            return Work(leave=True)
        if not (phases.is_training or (is_pausing and not phases.is_complete)):
            if copy.digest is None:
                return Work(final_changes=True)
            if (phases.is_evaluating or not saver.is_up_to_date) and not self.votes.is_result(copy):
                return None
        if in_step and phases.is_training and not phases.is_evaluating:
            return self._lease(session, now)
        is_over = not (phases.is_training or phases.is_evaluating) or bool(saver.ending)
        # A stopped run needs only its weights, which the middle of a step leaves as they are.
        may_save = not in_step or (is_over and not is_pausing) or bool(phases.failure)
        if is_pausing and may_save and self.copies.can_upload(session):
            phases.pause()  # this is the worker that the pause was waiting for
        if is_over or copy.leaving or saver.ending:
            return self._last_task(session, copy, may_save, now)
        if may_save and self._must_save_first:
            return self._with_save(None, session, now)
        if phases.is_evaluating:
            work = phases.task(session, now)
        else:
            work = None if self._waits_for_others(now) else self._lease(session, now)
        return self._with_save(work, session, now) if saver.is_wanted and may_save else work

    def _may_leave_state_to_others(self, copy: WorkerCopy, in_step: bool) -> bool:
        if copy.leaving and any(not each.leaving for each in self.copies.current()):
            return True
        # Its step will never land, and its loop would run the rest of the body without one.
        is_cut_short = in_step and not (self.phases.is_training or self.phases.failure)
        return is_cut_short and any(not (e.in_step or e.leaving) for e in self.copies.current())

    def _last_task(self, session: int, copy: WorkerCopy, may_save: bool, now: float) -> Work | None:
        """The worker has no more to compute, and is kept until the run's state is saved."""
        if not self.saver.is_up_to_date:
            is_sound = copy.step == self.steps.next and self.votes.is_borne_out(now)
            return self._with_save(None, session, now) if may_save and is_sound else None
        if copy.leaving:
            return Work(leave=True)
        return None if self.saver.ending else self.phases.task(session, now)

    def _lease(self, session: int, now: float) -> Work | None:
        work = self.rounds.lease(session, now, self._ready())
        if work and self.copies.is_only(self.run.member(session).seat):
            work.train.is_alone = self.run.plan.is_step(work.train.batches)
        return work

    def _ready(self) -> list[int]:
        """The sessions that are about to ask for a share of the open step."""
        copies = ((session, self.copies.of(session)) for session in self.run.roster.members)
        recent = (self.steps.next - 1, self.steps.next)
        return [session for session, each in copies if each.step in recent and not each.leaving]

    def _waits_for_others(self, now: float) -> bool:
        """For enough workers, for one that is joining, or for the lead."""
        tally = self.run.tally
        step_seconds = tally.position.seconds / max(tally.steps, 1)
        return (
            bool(self.run.roster.shortfall(now))
            or self.copies.hold_up(self.saver.newcomers_step, step_seconds, now)
            or self.waits_for_lead(now)
        )

    @property
    def _must_save_first(self) -> bool:
        if self.steps.next not in self.saver.urgent_steps:
            return False
        is_whole = self.phases.is_training or self.phases.last_pusher is None
        return is_whole and self.saver.newest.frontier < self.run.position().frontier

    def _with_save(self, work: Work | None, session: int, now: float) -> Work | None:
        """Adds the order for a checkpoint, if this worker can be the one to take it now."""
        saver = self.saver
        is_unfit = self._is_suspect(session, now) or self._is_for_the_lead(session, now)
        if saver.under_way or is_unfit or not self.copies.can_upload(session):
            return work
        work = work or Work()
        work.save.CopyFrom(saver.order(session, self.phases.is_complete, now))
        return work

    def _is_for_the_lead(self, session: int, now: float) -> bool:
        """Some variables may have changed only there, as a best score does."""
        lead, copies = self.run.lead, self.copies
        others = set(self.run.roster.sessions_of(lead.seat or 0)) - {session}
        return lead.is_minded and any(
            copies.of(other).step in (self.steps.next - 1, self.steps.next)
            and not (copies.of(other).in_step or copies.of(other).leaving)
            and copies.can_upload(other)
            and not self._is_suspect(other, now)
            for other in others & self.run.roster.punctual(now)
        )

    def _is_suspect(self, session: int, now: float) -> bool:
        """Its results have been contradicted, and another could save the same state."""
        roster, marks = self.run.roster, self.run.referee.marks
        able = {roster.members[each].seat for each in roster.punctual(now)}
        best = min(marks[seat] for seat in able.intersection(self.copies.current_seats()))
        return self.phases.is_training and marks[roster.members[session].seat] > best + 0.5
