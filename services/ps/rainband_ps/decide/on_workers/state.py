"""Shard 0's side of the protocol, with the optimizer on the workers.

Every answer brings the steps that the worker has yet to apply, and work for when it has. Training
waits for each evaluation, which is of the workers' own weights.
"""

from dataclasses import dataclass, replace

from rainband.job.blueprint import Blueprint
from rainband.job.plan import Plan
from rainband.job.position import RunPosition
from rainband.job.reasons import Waiting
from rainband_ps.decide import log as commits
from rainband_ps.decide.leader import Concerns, Instructions, Leader
from rainband_ps.decide.on_workers.agreement import Agreement
from rainband_ps.decide.on_workers.copies import Holder, Holders
from rainband_ps.decide.on_workers.outvoted import Outvoted
from rainband_ps.decide.on_workers.recovery import Muster
from rainband_ps.decide.on_workers.saver import WorkerSaver
from rainband_ps.decide.on_workers.step_log import StepLog
from rainband_ps.decide.pacing import Pacing
from rainband_ps.decide.turns import Answer, SaveOrder, Step, Turn, Verdict, Want, Work

HAND_IN_SECONDS = 60.0
"""A run that is over or being paused waits this long for a worker that can save its state."""
_LAST_VOTE_SECONDS = 10.0
"""The result waits this long for other workers to bear it out."""


@dataclass(frozen=True)
class Ending:
    complete: bool = False
    stopped: bool = False
    lost: bool = False


class SummingLeader(Leader):
    _saver_kind = WorkerSaver

    def __init__(
        self,
        plan: Plan,
        pacing: Pacing,
        muster: Muster,
        generation: int,
        kept_steps: int,
        blueprint: Blueprint,
        now: float,
    ) -> None:
        super().__init__(plan, pacing, muster.position, 1, blueprint, now)
        sequencer = self.sequencer
        assert isinstance(sequencer.saver, WorkerSaver)
        self._saver, self._saved_file = sequencer.saver, ""
        self._saver.begin(muster.checkpoint)
        self._plan, self._generation = plan, generation
        self._log = StepLog(plan, generation, muster.position, kept_steps)
        self._holders = Holders(self._log, sequencer.roster)
        self._agreement = Agreement(sequencer.tally.position, plan.total_steps)
        self._outvoted = Outvoted(sequencer, [tensor.name for tensor in blueprint.parameters])
        self._last_vote = -1, 0.0
        """The step whose weights are to be the result, and since when that has waited."""
        self._masks: set[bytes] = set()
        self._pushers: set[int] = set()
        """The seats whose pushes have counted in the open step."""
        self._is_pausing = False
        self._is_stopping, self._loops_step = False, bool(plan.spec.script)
        self._result: int | None = None
        """The digest of the model that is to be evaluated and saved."""
        self._unsaved_since: float | None = None
        self.beginning = self._log.next, muster.best.name
        sequencer.log.emit(commits.Seal(self._log.next, self._log.next))
        sequencer.tally.points.extend(muster.best.points)
        if muster.position.reverted:  # the last weights are gone, so there is no training on
            sequencer.stop(now)
        for seat, arrival in muster.arrivals.items():
            self._hear(seat, arrival.position, now)
            if arrival.was_lead:
                sequencer.lead.expect(seat, now)

    def obey(self, instructions: Instructions, now: float) -> None:
        self._is_stopping = instructions.stop
        stop = instructions.stop and not self._is_in_step(now)
        self._is_pausing, self._saved_file = instructions.pause, instructions.saved_file
        self._holders.reseat(instructions.seats, instructions.last_seat)
        if fragile := instructions.fragile_step:
            self._saver.urgent_steps |= {fragile - 1, fragile}
        super().obey(replace(instructions, pause=False, stop=stop), now)

    def open(self, seat: int, name: str, position: RunPosition | None, now: float) -> int:
        session = super().open(seat, name, position, now)
        self._hear(seat, position, now)
        self._outvoted.names[seat] = name
        return session

    def may_hand_in(self, session: int, turn: Turn, now: float) -> bool:
        """No step is sealed, and no result chosen, while it is open whose weights stand."""
        may, step = super().may_hand_in(session, turn, now), self._log.next
        if self._vote(session, turn, now).step != step:
            return may
        if turn.last_word and not self._is_borne_out(now):
            return False
        return may and not self._agreement.is_split(step)

    def hand_in(self, session: int, turn: Turn, now: float) -> Verdict | None:
        seat = self.sequencer.roster.members[session].seat
        holder = self._vote(session, turn, now)
        if holder.has_drifted:
            turn = replace(turn, push=None, scores=())
        holder.in_step, holder.leaving = turn.in_step, turn.leaving
        self._loops_step |= turn.in_step
        lead = self.sequencer.lead
        lead.is_minded |= turn.minds_lead
        if lead.behind_since and not self._waits_for_lead(now):
            self.sequencer.news += 1
        if turn.last_word and not holder.has_drifted:
            holder.digest = turn.digest
            self._result = turn.digest if session == self.sequencer.speaker else self._result
        verdict = super().hand_in(session, turn, now)
        if verdict is Verdict.SKIPPED:
            self._masks.clear()
        elif verdict is Verdict.ACCEPTED and turn.push and any(r.weight for r in turn.push.results):
            self._masks.add(turn.push.mask)
        if verdict is Verdict.ACCEPTED:
            self._pushers.add(seat)
        if verdict is Verdict.ACCEPTED and turn.push and turn.push.is_alone:
            self._log.alone = self._log.next, seat
            self._holders.leave_behind(seat)
        if self.sequencer.tally.steps > self._log.next:
            self._seal()
            if self._is_stopping:
                self.sequencer.stop(now, for_good=True)
        return verdict

    def answer(self, session: int, turn: Turn, now: float) -> Answer | None:
        answer = super().answer(session, turn, now)
        if answer is None or turn.want is not Want.WORK:
            return answer
        step = self._holder(session).step
        if step is None or not self._log.reaches(step):
            return answer
        return replace(answer, steps=self._log.since(step), position=self.sequencer.position())

    def is_lead(self, session: int, now: float) -> bool:
        lead = self.sequencer.lead
        holder = self._holders.by_seat.get(lead.seat or 0)
        if holder and self._would_lead_better(self._holder(session), holder):
            lead.give_way()
        return super().is_lead(session, now)

    def ending(self, now: float) -> Ending | None:
        """To be asked a few times a second. Not None once the generation has no more to give."""
        saver, sequencer = self._saver, self.sequencer
        if self._is_stopping and not self._is_in_step(now):
            sequencer.stop(now, for_good=True)
        saver.give_up_unless_in(set(filter(self._can_upload, sequencer.roster.punctual(now))))
        is_saved, is_one_absent = saver.newest == sequencer.position(), self._holders.is_one_absent
        nobody = not (self._holders.current() or is_one_absent)
        if self._is_pausing and (is_saved or nobody):
            sequencer.pause()
        complete, stopped = saver.ending or (False, False)
        if saver.ending and is_saved:
            return Ending(complete, stopped)
        attendance = sequencer.roster.attendance
        is_one_busy = any(attendance.is_busy(seat, now) for seat in self._holders.current_seats())
        if (
            saver.under_way
            or is_one_busy
            or is_one_absent
            or not (saver.ending or self._is_pausing)
        ):
            self._unsaved_since = None
        else:
            self._unsaved_since = self._unsaved_since or now
        is_overdue = now - (self._unsaved_since or now) > HAND_IN_SECONDS
        # A new worker builds the origin itself, but one that has trained cannot go back to it.
        leads_on = self._log.oldest == 0 > self._log.alone[0]
        can_join = self._can_load() or (leads_on and not self._holders.by_seat)
        if is_overdue or (nobody and not saver.under_way and (saver.ending or not can_join)):
            return Ending(
                stopped=stopped, lost=saver.newest.frontier < sequencer.position().frontier
            )
        return None

    def reason(self, now: float) -> str:
        if self._is_pausing:
            return Waiting("waiting for a worker to save the checkpoint")
        if self._agreement.is_split(self._log.next):
            return Waiting("waiting for more workers to say whose weights are right")
        if self._holders.is_one_absent and not self._holders.current():
            return Waiting("waiting for the worker that holds the latest steps")
        if self._holders.by_seat and not self._holders.current():
            return "loading the checkpoint onto the workers"
        if self._waits_for_lead(now):
            return Waiting("waiting for the lead worker's code")
        return super().reason(now)

    def notices(self) -> list[str]:
        return list(self._outvoted.notices)

    def concerns(self, now: float) -> Concerns:
        concerns, holders = super().concerns(now), self._holders
        is_awaited = any(holder.is_joining for holder in holders.by_seat.values())
        are_all_late = set(holders.current_seats()) <= set(concerns.overdue)
        is_stranded = is_awaited and are_all_late
        return replace(concerns, is_stranded=is_stranded, seats_with_state=holders.current_seats())

    def _work(self, session: int, now: float) -> Work | None:
        holder = self._holder(session)
        member = self.sequencer.roster.members[session]
        if holder.step is None or not self._log.reaches(holder.step):
            work = self._way_back(holder, now)
            member.is_stuck = not work and all(each.in_step for each in self._holders.current())
            return work
        member.is_stuck = False
        behind = self._log.next - holder.step
        # One that is far behind has nothing but steps to apply, so that nobody waits for it.
        is_free = behind <= 1 or len(self._holders.current()) == 1 or self._is_pausing
        work = self._task(session, holder, holder.in_step and not behind, now) if is_free else None
        return work or (Work() if behind else None)

    def _task(self, session: int, holder: Holder, in_step: bool, now: float) -> Work | None:
        """A loop that is `in_step` must finish the step before its state can be saved."""
        sequencer, saver = self.sequencer, self._saver
        saver.give_up_unless_in(sequencer.roster.members)
        if holder.leaving and any(not each.leaving for each in self._holders.current()):
            return Work(done=True, too_late=True)
        # Its step will never land, and its loop would run the rest of the body without one.
        is_cut_short = in_step and not (sequencer.is_training or sequencer.failure)
        if is_cut_short and any(not (e.in_step or e.leaving) for e in self._holders.current()):
            return Work(done=True, too_late=True)
        is_paused = self._is_pausing and not sequencer.is_complete
        if not (sequencer.is_training or is_paused):
            if holder.digest is None:
                return Work(last_word=True)
            is_saved = saver.newest == sequencer.position()
            if (sequencer.is_evaluating or not is_saved) and not self._holds_result(holder):
                return None
        is_over = not (sequencer.is_training or sequencer.is_evaluating) or bool(saver.ending)
        if in_step and sequencer.is_training and not sequencer.is_evaluating:
            return self._lease(session, now)
        # A stopped run needs only its weights, which the middle of a step leaves as they are.
        may_save = not in_step or (is_over and not self._is_pausing) or bool(sequencer.failure)
        if self._is_pausing and may_save and self._can_upload(session):
            sequencer.pause()
        if is_over or holder.leaving or saver.ending:
            if saver.newest != sequencer.position():
                may_save &= holder.step == self._log.next and self._is_borne_out(now)
                order = self._order_save(session, now) if may_save else None
                return Work(save=order) if order else None
            if holder.leaving:
                return Work(done=True, too_late=True)
            return None if saver.ending else sequencer.other_work(session, now)
        if may_save and self._must_save_first:
            order = self._order_save(session, now)
            return Work(save=order) if order else None
        if sequencer.is_evaluating:
            work = sequencer.other_work(session, now)
        elif sequencer.roster.shortfall(now) or self._waits_for_one(now):
            work = None
        else:
            work = self._lease(session, now)
        if saver.is_wanted and may_save and (order := self._order_save(session, now)):
            return replace(work or Work(), save=order)
        return work

    def _is_in_step(self, now: float) -> bool:
        """A loop has begun the open step. A stop waits for that, since its body cannot be left."""
        sequencer = self.sequencer
        return (self._loops_step and sequencer.is_training and not sequencer.is_evaluating) and any(
            sequencer.in_hand(session) or self._holder(session).in_step
            for session in sequencer.roster.punctual(now)
        )

    def _lease(self, session: int, now: float) -> Work | None:
        work = self.sequencer.lease(session, now, self._ready())
        if work and self._holders.is_only(self.sequencer.roster.members[session].seat):
            return replace(work, is_alone=self._plan.is_step(work.batches))
        return work

    @property
    def _must_save_first(self) -> bool:
        sequencer, saver = self.sequencer, self._saver
        if self._log.next not in saver.urgent_steps:
            return False
        is_whole = sequencer.is_training or sequencer.speaker is None
        return is_whole and saver.newest.frontier < sequencer.position().frontier

    def _holds_result(self, holder: Holder) -> bool:
        """What is evaluated must be what is saved, to the bit."""
        present = map(self._holder, self.sequencer.roster.members)
        digests = {each.digest for each in present if self._log.reaches(each.step)} - {None}
        if self.sequencer.speaker is None and self._result not in digests:
            self._result = holder.digest
        return self._result in (None, holder.digest)

    def _way_back(self, holder: Holder, now: float) -> Work | None:
        """For a worker without the run's state: a checkpoint that the kept steps lead on from."""
        if holder.leaving:
            return Work(done=True, too_late=True)
        if not self._holders.may_join(holder, now):
            return None
        if self._can_load():
            holder.has_drifted, holder.loading = False, self._log.step_of(self._saver.newest)
            holder.digest = None
            self._holders.count_attempt(holder, now)
            return Work(load=self._saved_file)
        if not (self._saver.under_way or self._saver.is_wanted):
            self._saver.is_wanted = True
            self.sequencer.news += 1
        return None

    def _order_save(self, session: int, now: float) -> SaveOrder | None:
        if self._saver.under_way or self._is_suspect(session, now) or not self._can_upload(session):
            return None
        position = self.sequencer.position()
        seat = self.sequencer.roster.members[session].seat
        number = self._saver.order(session, seat, position, self._log.next, now)
        return SaveOrder(number, position, self.sequencer.is_complete, self._points_to_save())

    def _can_upload(self, session: int) -> bool:
        """One that the coordinator cannot hear is left to try only if no other could."""
        roster = self.sequencer.roster
        is_away = roster.members[session].seat in roster.away
        return not is_away or set(self._holders.current_seats()) <= set(roster.away)

    def _is_suspect(self, session: int, now: float) -> bool:
        """Its results have been contradicted, and another could save the same state."""
        roster, marks = self.sequencer.roster, self.sequencer.referee.marks
        able = {roster.members[each].seat for each in roster.punctual(now)}
        best = min(marks[seat] for seat in able.intersection(self._holders.current_seats()))
        return self.sequencer.is_training and marks[roster.members[session].seat] > best + 0.5

    def _seal(self) -> None:
        sequencer, masks, self._masks = self.sequencer, self._masks, set()
        sequencer.tally.position.generation, self._pushers = self._generation, set()
        mask = b"" if b"" in masks else bytes(map(max, zip(*masks, strict=True)))
        point = sequencer.tally.latest if masks else None
        groups_json = sequencer.groups_json if masks else ""
        is_alone = self._log.alone[0] == self._log.next
        step = Step(sequencer.position(), bool(masks), mask, point, groups_json, is_alone)
        self._log.add(step, self._holders.needed_from(self._checkpoint_step()))
        sequencer.log.emit(commits.Seal(self._log.next, self._log.oldest))

    def _vote(self, session: int, turn: Turn, now: float) -> Holder:
        """Takes in where its worker is, and with what weights. A repeat changes nothing."""
        seat = self.sequencer.roster.members[session].seat
        holder, agreement = self._hear(seat, turn.position, now), self._agreement
        if holder.step is not None:
            is_news = agreement.add(holder.step, seat, turn.checksum)
            if is_news and self._last_vote[0] == holder.step:  # someone is waiting for it
                self.sequencer.news += 1
        for step in {self._log.next, holder.step or 0}:
            if agreement.is_split(step) and (dissent := agreement.dissent(step, self._voters(now))):
                if not dissent.is_rounding:
                    self._outvoted.note(dissent, step)
                for odd in dissent.seats if dissent.has_majority else ():
                    self._outvote(odd)
                self.sequencer.news += 1
        return holder

    def _is_borne_out(self, now: float) -> bool:
        """The weights after the last step, before anything is made of them that would last."""
        step = self._log.next
        if self._last_vote[0] != step:
            self._last_vote = step, now
        is_due = now > self._last_vote[1] + _LAST_VOTE_SECONDS
        is_settled = is_due or self._agreement.is_settled(step, self._voters(now))
        return is_settled and not self._agreement.is_split(step)

    def _voters(self, now: float) -> list[int]:
        attendance = self.sequencer.roster.attendance
        return [s for s in self._holders.current_seats() if not attendance.is_overdue(s, now)]

    def _outvote(self, seat: int) -> None:
        """It must take on the others' state, and nothing that it did with its own may count."""
        if holder := self._holders.by_seat.get(seat):
            holder.step, holder.digest, holder.has_drifted = None, None, True
        self._agreement.withdraw(seat)
        self._saver.distrust(seat)
        if seat in self._pushers:
            self.sequencer.redo_round()
            self._masks, self._pushers = set(), set()

    def _hear(self, seat: int, position: RunPosition | None, now: float) -> Holder:
        is_astray = position and position.reverted and not self.sequencer.tally.position.reverted
        step = None if is_astray else self._log.step_of(position, seat)
        return self._holders.hear(seat, step, now)

    def _holder(self, session: int) -> Holder:
        return self._holders.by_seat[self.sequencer.roster.members[session].seat]

    def _ready(self) -> list[int]:
        """The sessions that are about to ask for a share of the open step."""
        holders = ((session, self._holder(session)) for session in self.sequencer.roster.members)
        recent = (self._log.next - 1, self._log.next)
        return [session for session, each in holders if each.step in recent and not each.leaving]

    def _can_load(self) -> bool:
        step = self._log.step_of(self._saver.newest)
        return self._saved_file != "origin" and self._log.reaches(step)

    def _checkpoint_step(self) -> int | None:
        """Of the checkpoint that a newcomer will start from, if the kept steps lead on from it."""
        steps = map(self._log.step_of, (self._saver.newest, self._saver.under_way))
        return next(filter(self._log.reaches, steps), None)

    def _would_lead_better(self, other: Holder, lead: Holder) -> bool:
        """A lead without the run's state would miss steps, and one exports its own model."""
        if self._log.reaches(other.step) and not self._log.reaches(lead.step):
            return True
        result = self._result
        return result is not None and other.digest == result and lead.digest not in (None, result)

    def _waits_for_one(self, now: float) -> bool:
        return self._waits_for_joiner(now) or self._waits_for_lead(now)

    def _waits_for_lead(self, now: float) -> bool:
        lead, log = self.sequencer.lead, self._log
        step = self._holders.by_seat.get(lead.seat or 0, Holder()).step
        return lead.holds_up(step is not None and log.oldest <= step < log.next - 1, now)

    def _waits_for_joiner(self, now: float) -> bool:
        tally = self.sequencer.tally
        step_seconds = tally.position.seconds / max(tally.steps, 1)
        return self._holders.hold_up(self._checkpoint_step(), step_seconds, now)
