"""The sequencer of `diloco`, in which a batch takes effect a fragment at a time.

The inherited ledger settles a batch when its worker first hands it in, so that nobody else trains
it. It is counted, and a checkpoint has it, only once every fragment has carried it. If its replica
is lost before that, it is opened again.
"""

from collections.abc import Iterable
from dataclasses import replace

from rainband.job.blueprint import Blueprint
from rainband.job.plan import Plan
from rainband.job.position import RunPosition
from rainband.spec import Diloco
from rainband_ps.decide import log as commits
from rainband_ps.decide.ledger import Ledger
from rainband_ps.decide.pacing import Pacing
from rainband_ps.decide.saver import Saver
from rainband_ps.decide.sequencer import Sequencer
from rainband_ps.decide.streaming.fragment_ledger import Cargo
from rainband_ps.decide.streaming.schedule import Rounds
from rainband_ps.decide.streaming.tuner import Tuner
from rainband_ps.decide.turns import Push, Verdict, Work

_UNTIMED_SECONDS = 600.0
"""Before the first push, nobody knows how long a lease should take."""


class StreamingSequencer(Sequencer):
    def __init__(
        self,
        plan: Plan,
        pacing: Pacing,
        position: RunPosition,
        now: float,
        blueprint: Blueprint,
        saver: type[Saver],
    ) -> None:
        mode = plan.mode
        assert isinstance(mode, Diloco)
        self._carried = Ledger(plan.total_batches, position.frontier, position.settled)
        self._cargo, self._tuner = Cargo(plan, mode.fragment_count), Tuner(mode, plan.total_steps)
        super().__init__(plan, pacing, position, now, blueprint, saver)
        self._rounds = Rounds(plan, self._ledger, self._tuner, mode.fragment_count)
        self._sequences: dict[int, int] = {}
        """By session, of its latest push that counted."""
        self._starting: set[int] = set()
        """The sessions that have one lease, and will be back at once for the next."""
        self._now = now

    @property
    def choice(self) -> str:
        return self._tuner.choice

    def has_closed(self, session: int, round_number: int, now: float) -> bool:
        self._advance(now)
        is_open = round_number > self._rounds.closed and self.is_training
        if is_open and (member := self.roster.members.get(session)):
            self.roster.attendance.excuse(member.seat, now)
        return not is_open

    def apply_what_is_in(self, now: float) -> None:
        if self.is_training:
            self._update(self._cargo.waiting, now)

    def has_unsent(self, session: int) -> bool:
        return super().has_unsent(session) or (self.is_training and session in self._cargo.owners())

    def open(self, seat: int, name: str, now: float) -> int:
        session = super().open(seat, name, now)
        self._rounds.add(session)
        return session

    def close(self, session: int) -> None:
        if session in self.roster.members:
            self._rounds.remove(session, self._now)
            self._ledger.reopen(self._cargo.lose(session))
            self._sequences.pop(session, None)
            self._starting.discard(session)
        super().close(session)

    def push(self, session: int, push: Push, now: float, is_stale: bool = False) -> Verdict:
        if not push.diverged and push.sequence == self._sequences.get(session):
            return Verdict.LATE
        if push.results or push.diverged or not self.is_training:
            verdict = super().push(session, push, now, is_stale)
        else:
            verdict = Verdict.ACCEPTED
            self._settle(session, push, [], now)
        if verdict is Verdict.ACCEPTED:
            self._sequences[session] = push.sequence
            self._rounds.hand_in(session, push, now)
        else:  # the worker starts again from the centre
            self.release(session)
            self._rounds.excuse(session, now)
            self._ledger.reopen(self._cargo.lose(session))
            self.news += 1
        self._advance(now)
        return verdict

    def other_work(self, session: int, now: float) -> Work | None:
        self._advance(now)
        if work := super().other_work(session, now):
            self._rounds.excuse(session, now)
        return work

    def lease(self, session: int, now: float, ready: Iterable[int] = ()) -> Work | None:
        if self.is_winding_down and self.has_unsent(session):
            return self._rounds.lease_apart(session, [], now)
        if not self.is_training or self.is_winding_down or self._evaluations.holds_training:
            return None
        self.tally.start(now)
        seat = self.roster.members[session].seat
        if batches := self.referee.case(seat, now):
            return self._grant(session, self._rounds.lease_apart(session, batches, now), now)
        if self.referee.is_sidelined(seat):
            return None
        if work := self._share(session, now, ahead=False):
            return work
        # Taking over a lease would void all that its replica holds, so it is for the overdue only.
        leeway = 0 if self._rounds.step_seconds else _UNTIMED_SECONDS
        for holder in self._cargo.owners() | self._rounds.busy() | self._dispatcher.grants.keys():
            if holder != session and self.roster.is_overdue(holder, now - leeway):
                self.close(holder)
        return None

    def more(self, session: int, now: float) -> Work:
        can = self._may_extend(session, now) and not self._evaluations.holds_training
        work = self._share(session, now, ahead=True) if can else None
        self._starting.discard(session)
        return work or Work()

    def in_hand(self, session: int) -> int:
        if session in self._starting:  # its return says nothing about its speed
            return 0
        return self._rounds.under_way(session) or super().in_hand(session)

    def position(self) -> RunPosition:
        settled = sorted(self._carried.settled)
        return replace(self.tally.position, frontier=self._carried.frontier, settled=settled)

    def _share(self, session: int, now: float, ahead: bool) -> Work | None:
        window = self._evaluations.within_reach(self._round)
        opened = self._rounds.opened
        work = self._rounds.lease(session, window, self._cargo.owners(), now, ahead)
        self.news += self._rounds.opened - opened  # it has shares for those who wait
        return work and self._grant(session, work, now)

    def _grant(self, session: int, work: Work, now: float) -> Work:
        if work.batches:
            self._dispatcher.lease_these(session, list(work.batches), now)
            self._starting.add(session)
        return work

    def _settle(self, session: int, push: Push, batches: list[int], now: float) -> None:
        self._ledger.settle(batches)
        if push.diverged:
            self._carried.settle(batches)
            self.tally.skip(len(batches), now)
            self._count_skip(self._plan.step_of(min(batches)))
            if not self.failure:
                self._go_on(now)
            return
        carried = self._cargo.push(session, push.results, push.fragments)
        self.log.emit(replace(self._acceptance(session, push), fragment_samples=carried))
        if batches:
            self._skips_in_a_row = 0
            self.speaker = session if self._blueprint.winds_up else None

    def _advance(self, now: float) -> None:
        self._now = now
        for fragments in self._rounds.due(now):
            self.news += 1
            if self.is_training:
                self._update(fragments, now)
        window = self._evaluations.within_reach(self._round)
        # Pushes that missed their round, when there is no other to come.
        if self.is_training and not (self._rounds.open or self._ledger.has_free(window)):
            self._update(self._cargo.waiting, now)

    def _update(self, fragments: Iterable[int], now: float) -> None:
        if due := sorted(self._cargo.waiting.intersection(fragments)):
            self.log.emit(commits.Update("", len(self.roster.members), fragments=due))
            self.version += 1
            results = sorted(self._cargo.apply(due), key=lambda result: result.batch)
            self._carried.settle(result.batch for result in results)
            self.tally.apply(results, now)
            self._go_on(now)
