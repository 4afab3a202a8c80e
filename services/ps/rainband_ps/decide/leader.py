"""Shard 0's side of the protocol: workers' turns, the coordinator's word, and the others' norms.

After each call, the caller takes what `drain` gives, and has every shard apply it.
"""

import math
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from rainband.errors import StateError
from rainband.job.blueprint import Blueprint
from rainband.job.plan import Plan
from rainband.job.position import RunPosition
from rainband.records import Point
from rainband_ps.decide.log import Commit
from rainband_ps.decide.pacing import ExchangeSlots, Pacing
from rainband_ps.decide.saver import SavePoint, Saver
from rainband_ps.decide.sequencer import Sequencer
from rainband_ps.decide.streaming.rounds import StreamingSequencer
from rainband_ps.decide.turns import Answer, Turn, Verdict, Want, Work

_POINTS_IN_DOUBT = 2_000
"""The newest points that were reported; they are sent again if the report may have been lost."""
_HAND_IN_SECONDS, _HURRIED_SECONDS = 30.0, 10.0
"""For which a generation's end waits for a replica's batch. A transfer gets longer, if it can."""


@dataclass(frozen=True)
class Instructions:
    """From the coordinator. `ShardAssignment` in `node.proto` documents them."""

    seats: Collection[int]
    last_seat: int
    saved_commit: int
    save_step: int
    pause: bool
    stop: bool
    saved_file: str = ""
    last_old_seat: int = 0
    has_spare: bool = False
    fragile_step: int = 0
    awaits_evaluation: bool = False
    away: Collection[int] = ()
    reached: int = 0
    hurry: bool = False
    is_healing: bool = False


@dataclass(frozen=True)
class Concerns:
    """For the coordinator. `node.proto` documents them."""

    overdue: Sequence[int]
    spares: int
    unsound: Mapping[int, str]
    dead_end: str
    heard: Sequence[int]
    is_stranded: bool = False
    seats_with_state: Sequence[int] = ()


class Leader:
    _saver_kind = Saver

    def __init__(
        self,
        plan: Plan,
        pacing: Pacing,
        position: RunPosition,
        shards: int,
        blueprint: Blueprint,
        now: float,
    ) -> None:
        kind = StreamingSequencer if plan.mode.fragment_count else Sequencer
        self.sequencer = kind(plan, pacing, position, now, blueprint, self._saver_kind)
        self._slots = ExchangeSlots(pacing.max_exchanges)
        self._shards, self._has_replicas = shards, not plan.mode.sends_gradients
        self._halt: Instructions | None = None
        """A pause or a stop that waits for the replicas."""
        self._halt_since = math.inf
        self._norms: dict[int, Iterable[float]] = {}
        self._reported: deque[Point] = deque(maxlen=_POINTS_IN_DOUBT)

    @property
    def news(self) -> int:
        """Rises whenever a turn that got no answer should ask again."""
        return self.sequencer.news + self._slots.returned

    def obey(self, instructions: Instructions, now: float) -> None:
        sequencer = self.sequencer
        sequencer.reseat(instructions.seats, instructions.last_seat, now)
        sequencer.roster.has_spare = instructions.has_spare
        sequencer.roster.away = instructions.away
        sequencer.saver.confirm(instructions.saved_commit)
        sequencer.await_evaluation(instructions.awaits_evaluation)
        if instructions.pause or instructions.stop:
            self._halt, self._halt_since = instructions, min(self._halt_since, now)
            self._wind_down()
        self._keep_time(now)
        sequencer.save(instructions.save_step, now)

    def open(self, seat: int, name: str, position: RunPosition | None, now: float) -> int:
        """Gives the new session. Only a worker that keeps the run's state has a `position`."""
        return self.sequencer.open(seat, name, now)

    def close(self, session: int, now: float) -> None:
        if member := self.sequencer.roster.members.get(session):
            self.sequencer.roster.attendance.depart(member.seat, 0, now)
        self.sequencer.close(session)

    def name_of(self, session: int) -> str:
        """Its worker's. Raises StateError once the session is closed."""
        if session not in self.sequencer.roster.members:
            raise StateError(f"session {session} is closed")
        return self.sequencer.roster.members[session].name

    def may_hand_in(self, session: int, turn: Turn, now: float) -> bool:
        """After False, ask again as for `answer`."""
        self.name_of(session)
        self._attend(session, now)
        return not turn.push or turn.last_word or self.sequencer.can_judge(session, turn.push, now)

    def hand_in(self, session: int, turn: Turn, now: float) -> Verdict | None:
        """The first half of a turn. Its push must have been staged on every shard."""
        sequencer, verdict = self.sequencer, None
        self._attend(session, now)
        if turn.hands_in:
            self._wind_down()
        has_slot = self._slots.give_back(session) if turn.push or turn.want is Want.WORK else True
        if turn.last_word:
            sequencer.last_word(session, None if turn.push and turn.push.diverged else turn.push)
        elif turn.push:
            verdict = sequencer.push(session, turn.push, now, is_stale=not has_slot)
        sequencer.score(session, turn.scores, now)
        for note in turn.notes:
            sequencer.tally.note(note.step, note.values)
        if turn.stop:
            sequencer.stop(now)
        if turn.wound_up:
            sequencer.wind_up(session, now)
        if turn.want is Want.WORK:
            sequencer.release(session)
        return verdict

    def answer(self, session: int, turn: Turn, now: float) -> Answer | None:
        """The second half. After None, ask again on `news`, or after the sequencer's `patience`."""
        self.name_of(session)
        sequencer, members, work = self.sequencer, self.sequencer.roster.members, None
        if turn.want is Want.WORK and not (work := self._work(session, now)):
            return None
        needs_slot = turn.want is Want.EXCHANGE and sequencer.is_training
        if needs_slot and not self._slots.take(session, lambda holder: self._is_live(holder, now)):
            return None
        is_lead = self.is_lead(session, now)
        is_settled = is_lead or sequencer.lead.has_wound_up or sequencer.has_ended
        if turn.want is Want.LEAD and not is_settled:
            return None
        if turn.want is Want.MORE or turn.lease_ahead:
            work = sequencer.more(session, now)
        if work and (drops := sequencer.tally.position.rate_drops):
            work = replace(work, rate_drops=drops)
        unseen = sequencer.tally.evaluations[members[session].evaluations_seen :]
        members[session].evaluations_seen += len(unseen)
        sequencer.roster.attendance.depart(members[session].seat, sequencer.in_hand(session), now)
        return Answer(work, sequencer.log.length, len(members), unseen, is_lead)

    def is_lead(self, session: int, now: float) -> bool:
        return self.sequencer.lead.falls_to(session, now)

    def add_norm(self, shard: int, blocks: Iterable[float]) -> None:
        """A shard's answer to a `Measure` commit."""
        self._norms[shard] = blocks

    def drain(self, now: float) -> list[Commit]:
        """The commits that are new. Applying them may lead to more."""
        self._keep_time(now)
        if len(self._norms) == self._shards:
            squared, self._norms = math.fsum(chain(*self._norms.values())), {}
            self.sequencer.measured(math.sqrt(squared), now)
        return self.sequencer.log.drain()

    def take_save_point(self, commit: int) -> tuple[SavePoint, list[Point]]:
        return self.sequencer.saver.pending.pop(commit), self._points_to_save()

    def take_points(self, again: bool) -> list[Point]:
        """For a report. `again` says that the reports before it may have been lost."""
        fresh = list(self.sequencer.tally.points)
        self.sequencer.tally.points.clear()
        points = [*self._reported, *fresh] if again else fresh
        self._reported.extend(fresh)
        return points

    def reason(self, now: float) -> str:
        """What the run is waiting for, if anything."""
        return self.sequencer.reason(now)

    def notices(self) -> list[str]:
        """The latest things that people should be told."""
        return [choice] if (choice := self.sequencer.choice) else []

    def concerns(self, now: float) -> Concerns:
        sequencer, referee = self.sequencer, self.sequencer.referee
        unsound = {s: how for s, how in referee.unsound.items() if sequencer.roster.admits(s)}
        stand_ins = int(sequencer.is_training and referee.wants_stand_in(now))
        heard = sequencer.roster.attendance.heard(now)
        return Concerns(sequencer.overdue(now), stand_ins, unsound, sequencer.failure or "", heard)

    def _wind_down(self) -> None:
        if self._has_replicas and not self.sequencer.is_winding_down:
            self.sequencer.is_winding_down = True
            self.sequencer.news += 1

    def _keep_time(self, now: float) -> None:
        """Whatever is due, if only because time has passed."""
        sequencer, roster = self.sequencer, self.sequencer.roster
        if roster.note_absences(now):
            sequencer.news += 1
            for seat in roster.absent:
                for session in roster.sessions_of(seat):
                    self.close(session, now)
        halt = self._halt
        if halt and not any(self._is_handing_in(each, halt.hurry, now) for each in roster.members):
            self._halt = None
            if halt.pause:
                sequencer.apply_what_is_in(now)
                sequencer.pause()
            else:
                sequencer.stop(now, for_good=True)

    def _is_handing_in(self, session: int, hurry: bool, now: float) -> bool:
        roster, waited = self.sequencer.roster, now - self._halt_since
        if not (self._has_replicas and self.sequencer.has_unsent(session)):
            return False
        if roster.is_overdue(session, now):
            return False
        if hurry:
            return waited < _HURRIED_SECONDS
        return waited < _HAND_IN_SECONDS or roster.is_excused(session, now)

    def _attend(self, session: int, now: float) -> None:
        roster = self.sequencer.roster
        roster.attendance.arrive(roster.members[session].seat, now)

    def _is_live(self, session: int, now: float) -> bool:
        roster = self.sequencer.roster
        return session in roster.members and not roster.is_overdue(session, now)

    def _work(self, session: int, now: float) -> Work | None:
        sequencer = self.sequencer
        if work := sequencer.other_work(session, now):
            return work
        return None if sequencer.roster.shortfall(now) else sequencer.lease(session, now)

    def _points_to_save(self) -> list[Point]:
        """A checkpoint brings the points since the last, as no rollback will compute them again."""
        points = [*self._reported, *self.sequencer.tally.points]
        self._reported.clear()
        return points
