"""Rounds whose pushes become one update of the whole model: at a barrier, or each by itself."""

import math
from collections.abc import Iterable

from rainband.tensors.pushes import has_tensors
from rainband.v1 import shard_pb2 as pb
from rainband_ps.decide import pushes
from rainband_ps.decide.phases import Phase, Phases
from rainband_ps.decide.run import Run

_ON_EVERY_WORKER = (
    "change the rate, or step its scheduler, on every worker and not only on the lead, and by "
    "values that are the same on each, such as step.loss"
)
_FROM_THE_STEP = (
    "work the rate out from run.step_index alone, or set mode.optimizer_on to workers and change "
    "it in a hook's after_step"
)


class WholeRounds:
    """`parts.Rounds` documents the methods. The run's `pacing.rounds` says when a round is over."""

    def __init__(self, run: Run, phases: Phases) -> None:
        self._run, self._phases, self._pacing = run, phases, run.pacing
        self._round = run.pacing.rounds.next_round(run.plan, run.ledger)
        self._accepted: list[pb.BatchResult] = []
        self._spoiled = 0
        self.groups_json = ""
        """Of the latest push that counted."""

    def add(self, session: int) -> None:
        """A round waits for batches, and not for sessions."""

    def close(self, session: int) -> None:
        self._phases.close(session)

    def judge(
        self, session: int, push: pb.Push, has_slot: bool, now: float
    ) -> pb.Verdict.ValueType:
        return pushes.judge(self._run, self._phases, session, push, has_slot, now)

    def count(self, session: int, push: pb.Push, verdict: pb.Verdict.ValueType, now: float) -> None:
        run, phases = self._run, self._phases
        if verdict in pushes.SETTLING:
            run.ledger.settle(pushes.batches_of(push))
            if verdict == pb.VERDICT_ACCEPTED:
                self._accept(session, push)
            else:
                self._skip(push)
            if self._pacing.rounds.is_update_due(run.ledger, self._round) and not phases.failure:
                if self._accepted and self._pacing.measures_norm:
                    phases.current = Phase.MEASURING
                    run.log.emit(pb.Commit(measure=pb.Commit.Measure()))
                else:
                    self._update(now)
        pushes.end_lease(run, session, push, now)

    def measured(self, norm: float, now: float) -> None:
        if self._phases.current is Phase.MEASURING:
            self._phases.current = Phase.TRAINING
            if not math.isfinite(norm):
                self._spoil_round()
            self._update(now, norm)

    def apply_what_is_in(self, now: float) -> None:
        if self._phases.is_training and self._accepted and not self._pacing.all_or_nothing:
            self._update(now)

    def redo_round(self) -> None:
        """One of the pushes that have counted in it should not have."""
        if self._phases.current is Phase.TRAINING and self._accepted:
            self._run.ledger.reopen([result.batch for result in self._accepted])
            self._discard()
            self._run.news += 1

    def other_task(self, session: int, now: float) -> pb.Work | None:
        return self._phases.task(session, now)

    def lease(self, session: int, now: float, ready: Iterable[int] = ()) -> pb.Work | None:
        run = self._run
        if not self._phases.may_lease:
            return None
        run.tally.start(now)
        seat, referee = run.member(session).seat, run.referee
        if batches := referee.case(seat, now):
            return run.dispatcher.lease_these(session, batches, now)
        if referee.is_sidelined(seat):
            return None
        window, doubted = run.evaluations.within_reach(self._round), referee.doubted(seat)
        return run.dispatcher.lease(session, window, now, ready=ready, shun=doubted)

    def lease_ahead(self, session: int, now: float) -> pb.Work | None:
        run = self._run
        if not pushes.may_lease_ahead(run, self._phases, session, now):
            return None
        run.dispatcher.clock(session, now)
        window = run.evaluations.within_reach(self._round)
        return run.dispatcher.lease(session, window, now, again=True)

    def in_hand(self, session: int) -> int:
        return self._run.dispatcher.in_hand(session)

    def has_unsent(self, session: int) -> bool:
        return self._phases.is_training and bool(self._run.ledger.held(session))

    def has_closed(self, session: int, round_number: int, now: float) -> bool:
        return True

    def notices(self) -> list[str]:
        return []

    def _accept(self, session: int, push: pb.Push) -> None:
        if has_tensors(push):
            self._run.log.emit(pushes.acceptance(self._run, session, push))
        if not self._pacing.all_or_nothing:
            self._phases.skips_in_a_row = 0
        elif self._accepted:
            self._compare_rates(push.batches[0], self._accepted[0])
        self._accepted += push.batches
        if self._run.blueprint.winds_up:
            self._phases.last_pusher = session
        self.groups_json = push.groups_json

    def _compare_rates(self, result: pb.BatchResult, earlier: pb.BatchResult) -> None:
        if not math.isclose(result.rate, earlier.rate, rel_tol=1e-6):
            plan = self._run.plan
            way_out = _ON_EVERY_WORKER if plan.mode.workers_step else _FROM_THE_STEP
            self._phases.fail(
                f"two workers set different rates for step {plan.step_of(result.batch)}, "
                f"{result.rate:g} and {earlier.rate:g}; {way_out}"
            )

    def _skip(self, push: pb.Push) -> None:
        if self._pacing.all_or_nothing:
            self._spoil_round(is_expected=push.may_overflow)
        else:
            self._spoiled += len(push.batches)
            self._phases.count_skip(self._run.plan.step_of(min(pushes.batches_of(push))))

    def _spoil_round(self, is_expected: bool = False) -> None:
        ledger = self._run.ledger
        ledger.settle([batch for batch in self._round if not ledger.is_settled(batch)])
        self._discard()
        self._spoiled = len(self._round)
        if not is_expected:
            self._phases.count_skip(self._run.plan.step_of(self._round.start))

    def _discard(self) -> None:
        self._run.log.emit(pb.Commit(discard=pb.Commit.Discard()))
        self._accepted = []

    def _update(self, now: float, norm: float | None = None) -> None:
        """Closes the round, and opens the next."""
        run = self._run
        if self._accepted:
            workers = len(run.roster.members)
            update = pb.Commit.Update(groups_json=self.groups_json, live_workers=workers, norm=norm)
            run.log.emit(pb.Commit(update=update))
            run.version += 1
            self._phases.skips_in_a_row = 0
        run.tally.apply(sorted(self._accepted, key=lambda result: result.batch), now)
        run.tally.skip(self._spoiled, now)
        run.mark_applied(run.ledger)
        self._accepted, self._spoiled = [], 0
        self._round = self._pacing.rounds.next_round(run.plan, run.ledger)
        self._phases.go_on(now)
