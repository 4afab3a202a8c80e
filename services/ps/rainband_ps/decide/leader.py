"""Shard 0's side of the protocol: workers' turns, the coordinator's word, and the others' norms.

The leader sees no tensors, and has no threads, sockets or clock of its own. After each call, and
each event of a turn, the caller takes what `drain` gives, and has every shard apply it.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from rainband.errors import StateError
from rainband.rpc import decode
from rainband.tensors.pushes import push_to_stage
from rainband.v1 import node_pb2
from rainband.v1 import shard_pb2 as pb
from rainband_ps.decide import reports
from rainband_ps.decide.halt import Halt
from rainband_ps.decide.pacing import ExchangeSlots
from rainband_ps.decide.parts import Rounds, State
from rainband_ps.decide.phases import Phases
from rainband_ps.decide.run import Run
from rainband_ps.decide.validation import check_turn


@dataclass(frozen=True, slots=True)
class Held:
    """What the turn brings cannot be judged yet. Go on when there is `news`, or after a while."""


@dataclass(frozen=True, slots=True)
class Counted:
    """What the turn brought has been dealt with. Go on at once."""

    verdict: pb.Verdict.ValueType
    staleness: int
    """How many updates the weights had had since those behind its push."""


@dataclass(frozen=True, slots=True)
class Idle:
    """There is no answer yet. Go on when there is `news`, or after `patience` seconds."""

    patience: float


class Leader:
    """`assembly.py` puts one together."""

    def __init__(
        self, run: Run, phases: Phases, halt: Halt, rounds: Rounds, state: State, shards: int
    ) -> None:
        self.run, self.phases, self.rounds, self.state = run, phases, rounds, state
        self._halt, self._shards = halt, shards
        self._slots = ExchangeSlots(run.pacing.max_exchanges)
        self._norms: dict[int, Iterable[float]] = {}
        self._is_push_held = False

    def turn(
        self, session: int, turn: pb.Turn, outputs: bytes, clock: Callable[[], float]
    ) -> Iterator[Held | Counted | Idle | pb.Reply]:
        """One turn of a worker, from its arrival to the reply, which is the last thing given.

        In a synchronous run, one such turn from each worker makes a step. A push's tensors must
        have been staged on every shard. `outputs` are those of the turn's scores.
        """
        run, phases, rounds, state = self.run, self.phases, self.rounds, self.state
        check_turn(turn, run.blueprint)
        push = turn.push if turn.HasField("push") else None
        wants_work = turn.want == pb.WANT_WORK

        # It arrives. A worker that steps brings a checksum of its weights, and while the workers'
        # checksums disagree, nothing counts until a majority has said whose weights are right.
        while True:
            member, now = run.member(session), clock()
            run.roster.attendance.arrive(member.seat, now)
            can_judge = push is None or self._can_judge(session, push, now)
            if state.check_weights(session, turn, now) and can_judge:
                break
            yield Held()
        state.hear(session, turn, now)
        has_right_weights = state.has_right_weights(session)
        if turn.hands_in:
            phases.wind_down()

        # A push counts if the ledger still has its batches open, so a repeat changes nothing. The
        # round's last push commits the update.
        verdict = pb.VERDICT_UNSPECIFIED
        staleness = 0 if run.plan.mode.workers_step else run.version - turn.push.version
        has_slot = self._slots.give_back(session) if push or wants_work else True
        if push and has_right_weights:
            verdict = rounds.judge(session, push, has_slot, now)
            rounds.count(session, push, verdict, now)
            state.counted(session, push, verdict)
        elif turn.HasField("asked") and has_right_weights:
            run.asked.score(session, turn.asked, turn.scores.batches, outputs, now)
            run.news += 1
        elif turn.HasField("scores") and has_right_weights:
            phases.take_scores(session, turn.scores.batches, outputs, now)
        elif turn.HasField("final_changes"):
            phases.take_final_changes(session, push_to_stage(turn))
        elif turn.wound_up:
            phases.wind_up(session, now)
        for note in map(decode.point, turn.notes):
            run.tally.note(note.step, note.values)
        if turn.stop:
            rounds.apply_what_is_in(now)
            phases.stop(now)
        if wants_work:
            run.release(session)

        # Where the workers step, the update is their job. Sealing makes the step's mean final, and
        # keeps the step for each of them to apply.
        state.seal_finished_step()
        self._halt_if_due(now)
        yield Counted(verdict, max(staleness, 0))

        # The worker waits here for the rest of its step, since only then are there new batches.
        while (work := self._what_it_wants(session, turn, now := clock())) is None:
            yield Idle(run.dispatcher.patience(session))

        # It is answered with the sealed steps that it has yet to apply, and its next task.
        if work.HasField("train"):
            work.train.rate_drops = run.tally.position.rate_drops
        evaluations = run.tally.evaluations[member.evaluations_seen :]
        member.evaluations_seen += len(evaluations)
        run.roster.attendance.depart(member.seat, rounds.in_hand(session), now)
        yield pb.Reply(
            verdict=verdict,
            catch_up=state.catch_up(session) if wants_work else None,
            work=work,
            is_lead=self.is_lead(session, now),
            live_workers=len(run.roster.members),
            evaluations=map(decode.encode_point, evaluations),
        )

    @property
    def news(self) -> int:
        """Rises whenever a turn that is waiting should go on."""
        return self.run.news + self._slots.returned

    def obey(self, assignment: node_pb2.ShardAssignment, now: float) -> None:
        run = self.run
        self.state.obey(assignment)
        for session in run.roster.reseat(assignment.seats, assignment.last_seat, now):
            self.rounds.close(session)
        run.roster.has_spare, run.roster.away = assignment.has_spare, set(assignment.away)
        run.news += 1
        self.phases.await_evaluation(assignment.awaits_evaluation)
        if assignment.halt:
            self._halt.ask(assignment, run.tally.steps, now)
            self.phases.wind_down()
        self._keep_time(now)
        self.phases.export(assignment.save_step, now)

    def open(self, hello: pb.Hello, now: float) -> int:
        """Gives the new session, which replaces any other of its seat."""
        seat, roster = hello.seat, self.run.roster
        if not roster.admits(seat):
            raise StateError(f"seat {seat} has been taken from {hello.worker}")
        self.state.open(seat, hello.worker, hello.position_json, now)
        for session in roster.sessions_of(seat):
            self.rounds.close(session)
        session = self.run.add_session(seat, hello.worker, now, max(hello.processes, 1))
        self.rounds.add(session)
        return session

    def close(self, session: int, now: float) -> None:
        if member := self.run.roster.members.get(session):
            self.run.roster.attendance.depart(member.seat, 0, now)
            self.rounds.close(session)

    def is_lead(self, session: int, now: float) -> bool:
        self.state.review_lead(session)
        return self.run.lead.falls_to(session, now)

    def add_norm(self, shard: int, blocks: Iterable[float]) -> None:
        """A shard's answer to a `Measure` commit."""
        self._norms[shard] = blocks

    def drain(self, now: float) -> list[pb.Commit]:
        """The commits that are new. Applying them may lead to more."""
        self._keep_time(now)
        if len(self._norms) == self._shards:
            squared, self._norms = math.fsum(chain(*self._norms.values())), {}
            self.rounds.measured(math.sqrt(squared), now)
        return self.run.log.drain()

    def report(self, now: float) -> node_pb2.ShardReport:
        """For the coordinator, a few times a second. It has no progress and no points."""
        report = node_pb2.ShardReport(
            concerns=reports.concerns(self.run, self.phases, now), notices=self.rounds.notices()
        )
        self.state.describe(report, now)
        return report

    def reason(self, now: float) -> str:
        """Why the run is not training, if it is not."""
        return self.state.reason(now) or reports.reason(self.run, self.phases, now)

    def _can_judge(self, session: int, push: pb.Push, now: float) -> bool:
        """The referee may need a second push, to compare a generation's first one with."""
        run, grants = self.run, self.run.dispatcher.grants
        if session not in grants or not self.phases.is_training:
            return True
        took, is_alone = now - grants[session].since, len(grants) == 1
        can = run.referee.can_judge(run.member(session).seat, push, took, is_alone, now)
        run.news += can and self._is_push_held
        self._is_push_held = not can
        return can

    def _what_it_wants(self, session: int, turn: pb.Turn, now: float) -> pb.Work | None:
        """None if the turn must wait for it. The work may have no task."""
        run, phases, work = self.run, self.phases, None
        run.member(session)
        if turn.want == pb.WANT_WORK and not (work := self.state.next_task(session, now)):
            return None
        needs_slot = turn.want == pb.WANT_EXCHANGE and phases.is_training
        if needs_slot and not self._slots.take(session, lambda other: self._is_live(other, now)):
            return None
        if turn.want == pb.WANT_LEAD and not (
            self.is_lead(session, now) or run.lead.has_wound_up or phases.has_ended
        ):
            return None
        if turn.want == pb.WANT_EVALUATION and self.state.has_right_weights(session):
            return run.asked.task(session, turn.asked, now)
        if turn.want == pb.WANT_MORE or turn.lease_ahead:
            work = self.rounds.lease_ahead(session, now)
        return work or pb.Work()

    def _is_live(self, session: int, now: float) -> bool:
        roster = self.run.roster
        return session in roster.members and not roster.is_overdue(session, now)

    def _keep_time(self, now: float) -> None:
        """Whatever is due, if only because time has passed."""
        roster = self.run.roster
        if roster.note_absences(now):
            self.run.news += 1
            for seat in roster.absent:
                for session in roster.sessions_of(seat):
                    self.close(session, now)
        self._halt_if_due(now)

    def _halt_if_due(self, now: float) -> None:
        halt = self._halt
        if halt.is_pending and not self.state.delays(halt, now):
            halt.is_pending = False
            self.rounds.apply_what_is_in(now)
            if halt.is_pause:
                self.phases.pause()
            else:
                self.phases.stop(now, for_good=True)
