"""The leader's part for a run whose state lives on the workers."""

from rainband.job.reasons import Waiting
from rainband.v1 import node_pb2
from rainband.v1 import shard_pb2 as pb
from rainband_ps.decide.halt import Halt
from rainband_ps.decide.on_workers.copies import Copies
from rainband_ps.decide.on_workers.open_step import OpenStep
from rainband_ps.decide.on_workers.recovery import Recovery
from rainband_ps.decide.on_workers.saver import WorkerSaver
from rainband_ps.decide.on_workers.step_log import StepLog
from rainband_ps.decide.on_workers.tasks import Tasks
from rainband_ps.decide.on_workers.votes import Votes
from rainband_ps.decide.phases import Phases
from rainband_ps.decide.run import Run
from rainband_ps.decide.whole_rounds import WholeRounds

HAND_IN_SECONDS = 60.0
"""A run that is over or being paused waits this long for a worker that can save its state."""


class StateOnWorkers:
    """`parts.State` documents the methods."""

    def __init__(
        self,
        run: Run,
        phases: Phases,
        halt: Halt,
        rounds: WholeRounds,
        steps: StepLog,
        saver: WorkerSaver,
    ) -> None:
        self._run, self._phases, self._halt = run, phases, halt
        self._steps, self._saver = steps, saver
        self._copies = copies = Copies(run, steps)
        self._open_step = OpenStep(run, rounds, steps, copies)
        self._votes = Votes(run, phases, steps, copies, saver, self._open_step)
        self._tasks = Tasks(run, phases, halt, rounds, steps, copies, saver, self._votes)
        self._beginning = node_pb2.Beginning(step=steps.next)
        self._loops_step = bool(run.plan.spec.script)
        """The user's loops step the optimizer themselves."""
        self._unsaved_since: float | None = None

    def begin(self, recovery: Recovery, now: float) -> None:
        run = self._run
        self._beginning.worker = recovery.best.worker
        run.log.emit(self._steps.seal_commit())
        run.tally.points.extend(recovery.points)
        if recovery.position.reverted:  # the last weights are gone, so there is no training on
            self._phases.stop(now)
        for seat, hello in recovery.arrivals.items():
            self._copies.hear(seat, hello.position_json, now)
            if hello.was_lead:
                run.lead.expect(seat, now)

    def obey(self, assignment: node_pb2.ShardAssignment) -> None:
        self._copies.reseat(assignment.seats, assignment.last_seat)
        self._saver.confirm(assignment.saved_commit, assignment.saved_file)
        if step := assignment.failing_step:
            self._saver.urgent_steps |= {step - 1, step}

    def open(self, seat: int, name: str, position_json: str, now: float) -> None:
        self._copies.hear(seat, position_json, now)
        self._votes.outvoted.names[seat] = name

    def check_weights(self, session: int, turn: pb.Turn, now: float) -> bool:
        votes = self._votes
        if votes.vote(self._run.member(session).seat, turn.state, now).step != self._steps.next:
            return True
        return votes.is_borne_out(now) if turn.HasField("final_changes") else not votes.is_split

    def hear(self, session: int, turn: pb.Turn, now: float) -> None:
        copy, lead, state = self._copies.of(session), self._run.lead, turn.state
        copy.in_step, copy.leaving = state.in_step, state.leaving
        self._loops_step |= state.in_step
        lead.is_minded |= state.minds_lead
        if lead.behind_since and not self._tasks.waits_for_lead(now):
            self._run.news += 1
        if turn.HasField("final_changes") and not copy.has_drifted:
            self._votes.take_digest(session, turn.final_changes.digest)

    def has_right_weights(self, session: int) -> bool:
        return not self._copies.of(session).has_drifted

    def counted(self, session: int, push: pb.Push, verdict: pb.Verdict.ValueType) -> None:
        self._open_step.add(self._run.member(session).seat, push, verdict)

    def seal_finished_step(self) -> None:
        if self._run.tally.steps > self._steps.next:
            self._open_step.seal(self._saver.newcomers_step)

    def next_task(self, session: int, now: float) -> pb.Work | None:
        return self._tasks.choose(session, now)

    def catch_up(self, session: int) -> pb.CatchUp | None:
        step = self._copies.of(session).step
        if step is None or not self._steps.reaches(step):
            return None
        position = self._run.position()
        return pb.CatchUp(steps=self._steps.since(step), position_json=position.to_json())

    def review_lead(self, session: int) -> None:
        lead = self._run.lead
        copy = self._copies.by_seat.get(lead.seat or 0)
        if copy and self._votes.would_lead_better(self._copies.of(session), copy):
            lead.give_way()

    def delays(self, halt: Halt, now: float) -> bool:
        """A pause waits for a worker that can save, to which `Tasks` then gives the order.

        A stop waits for the step that a loop has begun, since its body cannot be left.
        """
        run, phases = self._run, self._phases
        if halt.is_pause:
            return not (self._is_saved(now) or self._copies.is_state_lost)
        is_open = halt.step == self._steps.next and phases.is_training and not phases.is_evaluating
        return (self._loops_step and is_open) and any(
            run.dispatcher.in_hand(session) or self._copies.of(session).in_step
            for session in run.roster.punctual(now)
        )

    def reason(self, now: float) -> str:
        copies = self._copies
        if self._halt.is_pause:
            return Waiting("waiting for a worker to save the checkpoint")
        if self._votes.is_split:
            return Waiting("waiting for more workers to say whose weights are right")
        if copies.is_one_absent and not copies.current():
            return Waiting("waiting for the worker that holds the latest steps")
        if copies.by_seat and not copies.current():
            return "loading the checkpoint onto the workers"
        if self._tasks.waits_for_lead(now):
            return Waiting("waiting for the lead worker's code")
        return ""

    def describe(self, report: node_pb2.ShardReport, now: float) -> None:
        concerns, seats = report.concerns, self._copies.current_seats()
        is_awaited = any(copy.is_joining for copy in self._copies.by_seat.values())
        concerns.is_stranded = is_awaited and set(seats) <= set(concerns.overdue)
        concerns.seats_with_state.extend(seats)
        report.notices.extend(self._votes.outvoted.notices)
        report.beginning.CopyFrom(self._beginning)
        if ending := self._ending(now):
            report.ending.CopyFrom(ending)

    def _is_saved(self, now: float) -> bool:
        """A periodic checkpoint is taken before the vote on its weights, which may yet void it."""
        return self._saver.is_up_to_date and self._votes.is_borne_out(now)

    def _ending(self, now: float) -> node_pb2.Ending | None:
        """Not None once the generation has no more to give."""
        saver, copies, roster = self._saver, self._copies, self._run.roster
        saver.give_up_unless_in(set(filter(copies.can_upload, roster.punctual(now))))
        if saver.ending and self._is_saved(now):
            return saver.ending
        is_one_busy = any(roster.attendance.is_busy(s, now) for s in copies.current_seats())
        may_yet_save = saver.under_way or is_one_busy or copies.is_one_absent
        is_stalled = (saver.ending or self._halt.is_pause) and not may_yet_save
        self._unsaved_since = (self._unsaved_since or now) if is_stalled else None
        is_overdue = now - (self._unsaved_since or now) > HAND_IN_SECONDS
        # A new worker builds the origin itself, but one that has trained cannot go back to it.
        can_join = saver.loadable_step is not None or (self._steps.has_all and not copies.by_seat)
        is_hopeless = copies.is_state_lost and not saver.under_way
        if is_overdue or (is_hopeless and (saver.ending or not can_join)):
            stopped = saver.ending is not None and saver.ending.stopped
            lost = saver.newest.frontier < self._run.position().frontier
            return node_pb2.Ending(stopped=stopped, lost=lost)
        return None
