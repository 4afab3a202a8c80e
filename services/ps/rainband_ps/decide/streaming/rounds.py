"""The rounds of `diloco`, in which a batch takes effect a fragment at a time.

The run's ledger settles a batch when its worker first hands it in, so that nobody else trains it.
It is counted, and a checkpoint has it, only once every fragment has carried it. If its replica is
lost before that, it is opened again.
"""

from collections.abc import Iterable

from rainband.spec import Diloco
from rainband.tensors.pushes import fragments_of
from rainband.v1 import shard_pb2 as pb
from rainband_ps.decide import pushes
from rainband_ps.decide.ledger import Ledger
from rainband_ps.decide.phases import Phases
from rainband_ps.decide.run import Run
from rainband_ps.decide.streaming.fragment_ledger import FragmentLedger
from rainband_ps.decide.streaming.schedule import Schedule
from rainband_ps.decide.streaming.tuner import Tuner

_UNTIMED_SECONDS = 600.0
"""Before the first push, nobody knows how long a lease should take."""


class StreamingRounds:
    """`parts.Rounds` documents the methods."""

    def __init__(self, run: Run, phases: Phases, now: float) -> None:
        plan, mode = run.plan, run.plan.mode
        assert isinstance(mode, Diloco)
        self._run, self._phases = run, phases
        self._carried = Ledger(plan.total_batches, run.ledger.frontier, run.ledger.settled)
        self._fragments = FragmentLedger(plan, mode.fragment_count)
        self._tuner = Tuner(mode, plan.total_steps)
        self._schedule = Schedule(plan, run.ledger, self._tuner, mode.fragment_count)
        self._sequences: dict[int, int] = {}
        """By session, of its latest push that counted."""
        self._starting: set[int] = set()
        """The sessions that have one lease, and will be back at once for the next."""
        self._now = now

    def add(self, session: int) -> None:
        self._schedule.add(session, self._run.member(session).processes)

    def close(self, session: int) -> None:
        self._schedule.remove(session, self._now)
        self._run.ledger.reopen(self._fragments.lose(session))
        self._sequences.pop(session, None)
        self._starting.discard(session)
        self._phases.close(session)

    def judge(
        self, session: int, push: pb.Push, has_slot: bool, now: float
    ) -> pb.Verdict.ValueType:
        if self._is_repeat(session, push):
            return pb.VERDICT_LATE
        if self._phases.is_training and not (push.batches or push.diverged):
            return pb.VERDICT_ACCEPTED  # it carries earlier batches in further fragments
        return pushes.judge(self._run, self._phases, session, push, has_slot, now)

    def count(self, session: int, push: pb.Push, verdict: pb.Verdict.ValueType, now: float) -> None:
        run = self._run
        if self._is_repeat(session, push):
            return
        if verdict == pb.VERDICT_ACCEPTED:
            self._accept(session, push, now)
        else:  # the worker starts again from the centre
            if verdict == pb.VERDICT_SKIPPED:
                self._skip(pushes.batches_of(push), now)
            pushes.end_lease(run, session, push, now)
            run.release(session)
            self._schedule.go_on_without(session, now)
            run.ledger.reopen(self._fragments.lose(session))
            run.news += 1
        self._advance(now)

    def measured(self, norm: float, now: float) -> None:
        """No outer step asks for a norm."""

    def apply_what_is_in(self, now: float) -> None:
        if self._phases.is_training:
            self._update(self._fragments.waiting, now)

    def other_task(self, session: int, now: float) -> pb.Work | None:
        self._advance(now)
        if work := self._phases.task(session, now):
            self._schedule.go_on_without(session, now)
        return work

    def lease(self, session: int, now: float, ready: Iterable[int] = ()) -> pb.Work | None:
        run, schedule = self._run, self._schedule
        if self._phases.is_winding_down and self.has_unsent(session):
            return pb.Work(train=schedule.lease_apart(session, [], now))
        if not self._phases.may_lease:
            return None
        run.tally.start(now)
        seat = run.member(session).seat
        if batches := run.referee.case(seat, now):
            return self._grant(session, schedule.lease_apart(session, batches, now), now)
        if run.referee.is_sidelined(seat):
            return None
        if work := self._share(session, now, ahead=False):
            return work
        # Taking over a lease would void all that its replica holds, so it is for the overdue only.
        leeway = 0 if schedule.step_seconds else _UNTIMED_SECONDS
        for other in self._fragments.owners() | schedule.busy() | run.dispatcher.grants.keys():
            if other != session and run.roster.is_overdue(other, now - leeway):
                self.close(other)
        return None

    def lease_ahead(self, session: int, now: float) -> pb.Work | None:
        run, phases = self._run, self._phases
        may = pushes.may_lease_ahead(run, phases, session, now) and phases.may_lease
        work = self._share(session, now, ahead=True) if may else None
        self._starting.discard(session)
        return work

    def in_hand(self, session: int) -> int:
        if session in self._starting:  # its return says nothing about its speed
            return 0
        return self._schedule.under_way(session) or self._run.dispatcher.in_hand(session)

    def has_unsent(self, session: int) -> bool:
        has_trained = self._run.ledger.held(session) or session in self._fragments.owners()
        return self._phases.is_training and bool(has_trained)

    def has_closed(self, session: int, round_number: int, now: float) -> bool:
        self._advance(now)
        roster = self._run.roster
        is_open = round_number > self._schedule.closed and self._phases.is_training
        if is_open and (member := roster.members.get(session)):
            roster.attendance.extend_deadline(member.seat, now)
        return not is_open

    def notices(self) -> list[str]:
        return [self._tuner.choice] if self._tuner.choice else []

    @property
    def _window(self) -> range:
        return self._run.evaluations.within_reach(range(self._run.plan.total_batches))

    def _is_repeat(self, session: int, push: pb.Push) -> bool:
        """The ledger cannot tell, of a push that has no batches."""
        return not push.diverged and push.sequence == self._sequences.get(session)

    def _share(self, session: int, now: float, ahead: bool) -> pb.Work | None:
        schedule, opened = self._schedule, self._schedule.opened
        lease = schedule.lease(session, self._window, self._fragments.owners(), now, ahead)
        self._run.news += schedule.opened - opened  # it has shares for those who wait
        return self._grant(session, lease, now) if lease else None

    def _grant(self, session: int, lease: pb.Work.Train, now: float) -> pb.Work:
        if lease.batches:
            self._run.dispatcher.lease_these(session, list(lease.batches), now)
            self._starting.add(session)
        return pb.Work(train=lease)

    def _accept(self, session: int, push: pb.Push, now: float) -> None:
        run = self._run
        run.ledger.settle(pushes.batches_of(push))
        commit = pushes.acceptance(run, session, push)
        carried = self._fragments.push(session, push.batches, fragments_of(push))
        commit.accept.fragment_samples.extend(carried)
        run.log.emit(commit)
        if push.batches:
            self._phases.skips_in_a_row = 0
            self._phases.last_pusher = session if run.blueprint.winds_up else None
            pushes.end_lease(run, session, push, now)
        self._sequences[session] = push.sequence
        self._schedule.hand_in(session, push, now)

    def _skip(self, batches: list[int], now: float) -> None:
        run = self._run
        run.ledger.settle(batches)
        self._carried.settle(batches)
        run.mark_applied(self._carried)
        run.tally.skip(len(batches), now)
        self._phases.count_skip(run.plan.step_of(min(batches)))
        if not self._phases.failure:
            self._phases.go_on(now)

    def _advance(self, now: float) -> None:
        self._now = now
        for fragments in self._schedule.due(now):
            self._run.news += 1
            if self._phases.is_training:
                self._update(fragments, now)
        # Pushes that missed their round, when there is no other to come.
        if not (self._schedule.open or self._run.ledger.has_free(self._window)):
            self.apply_what_is_in(now)

    def _update(self, fragments: Iterable[int], now: float) -> None:
        run = self._run
        if due := sorted(self._fragments.waiting.intersection(fragments)):
            update = pb.Commit.Update(live_workers=len(run.roster.members), fragments=due)
            run.log.emit(pb.Commit(update=update))
            run.version += 1
            results = sorted(self._fragments.apply(due), key=lambda result: result.batch)
            self._carried.settle(result.batch for result in results)
            run.mark_applied(self._carried)
            run.tally.apply(results, now)
            self._phases.go_on(now)
