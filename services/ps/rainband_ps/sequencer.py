"""Shard 0's decisions: what counts, in which order, and who does what next.

The sequencer sees no tensors and has no threads, sockets or clock. Calls go in with the time;
commits come out of `drain`, for every shard to apply.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from rainband.errors import StateError
from rainband.plan import Plan
from rainband_ps import commits
from rainband_ps.dispatcher import Dispatcher
from rainband_ps.evaluation import Evaluation
from rainband_ps.ledger import Ledger
from rainband_ps.pacing import Pacing
from rainband_ps.roster import Member, Roster
from rainband_ps.tally import Standing, Tally
from rainband_ps.turns import BatchResult, Push, Score, Verdict, Work

MAX_SKIPS_IN_A_ROW = 10
CHECKPOINT_SECONDS = 60.0
_SLOW_SECONDS = 10.0


@dataclass(frozen=True)
class Cut:
    """What shard 0 adds to the checkpoint at a `Save` commit."""

    standing: Standing
    last: bool = False
    complete: bool = False


class Sequencer:
    def __init__(self, plan: Plan, pacing: Pacing, standing: Standing, now: float) -> None:
        self._plan = plan
        self._pacing = pacing
        self._ledger = Ledger(plan.total_batches, standing.frontier, standing.settled)
        self._dispatcher = Dispatcher(plan, pacing, self._ledger)
        self.roster = Roster(plan.spec.min_workers, gather=standing.frontier == 0)
        self.tally = Tally(plan, standing)
        self.commit = 0
        self.version = 0
        self.cuts: dict[int, Cut] = {}
        """By commit, for the caller to take."""
        self.failure: str | None = None
        self.news = 0
        """Rises whenever a worker that was told to wait should ask again."""
        self._outbox: list[commits.Commit] = []
        self._round = self._next_round()
        self._accepted: list[BatchResult] = []
        self._spoiled = 0
        self._groups_json = ""
        self._skips_in_a_row = 0
        self._evaluations: dict[int, Evaluation] = {}
        self._exchanging: set[int] = set()
        self._measuring = False
        self._training = True
        self._over = False
        self._saving: int | None = None
        self._saved_step, self._saved_time = self.tally.steps, now
        if self._ledger.is_done:
            self.stop()
        else:  # an evaluation may have been under way when the checkpoint was cut
            self._evaluate_if_due(standing.eval_step)

    def drain(self) -> list[commits.Commit]:
        outbox, self._outbox = self._outbox, []
        return outbox

    # What the coordinator says.

    def reseat(self, seats: Collection[int], last_seat: int) -> None:
        for session in self.roster.reseat(seats, last_seat):
            self.close(session)
        self.news += 1

    def saved(self, commit: int) -> None:
        if self._saving is not None and commit >= self._saving:
            self._saving = None

    def pause(self) -> None:
        """Ends the generation at once, with a checkpoint."""
        self._training = False
        self._end(complete=False)

    def stop(self) -> None:
        """Ends training; the generation ends after the final evaluation."""
        if self._training:
            self._training = False
            self._evaluate(self._plan.eval_batches)
            self._end_if_evaluated()

    # What workers say.

    def open(self, seat: int, name: str, now: float) -> int:
        if not self.roster.admits(seat):
            raise StateError(f"seat {seat} has been taken from {name}")
        for session in self.roster.sessions_of(seat):
            self.close(session)
        session = self._emit(commits.Open())
        self.roster.add(session, Member(seat, name), now)
        self._dispatcher.add(session)
        self.news += 1
        return session

    def close(self, session: int) -> None:
        if self.roster.members.pop(session, None):
            self._dispatcher.remove(session)
            self._exchanging.discard(session)
            self._emit(commits.Close(session))
            self.news += 1
            self._end_if_evaluated()

    def push(self, session: int, push: Push, now: float) -> Verdict:
        batches = [result.batch for result in push.results]
        limit = self._pacing.max_staleness
        if not (self._training and batches and self._ledger.may_settle(session, batches)):
            verdict = Verdict.LATE
        elif limit is not None and self.version - push.version > limit:
            verdict = Verdict.STALE
        else:
            verdict = Verdict.SKIPPED if push.diverged else Verdict.ACCEPTED
            self._settle(session, push, batches, now)
        if push.keep_leases:
            self._ledger.release(session, batches)
            self._exchanging.discard(session)
            self.news += 1
        else:
            self._dispatcher.clock(session, now)
            self.release(session)
        return verdict

    def score(self, session: int, scores: Iterable[Score]) -> None:
        for score in scores:
            if evaluation := self._evaluations.get(score.snapshot):
                evaluation.add(session, score)
                if evaluation.ledger.is_done:
                    del self._evaluations[score.snapshot]
                    self.tally.evaluated(evaluation.step, evaluation.result())
                    self._emit(commits.Forget(score.snapshot))
                    self._end_if_evaluated()

    def release(self, session: int) -> None:
        """The session is through with whatever it was given."""
        if self._dispatcher.release(session) or session in self._exchanging:
            self._exchanging.discard(session)
            self.news += 1

    def work(self, session: int, now: float) -> Work | None:
        """For a session that holds nothing. After None, ask again on news or after `patience`."""
        if self._over:
            return Work(done=True)
        for snapshot, evaluation in self._evaluations.items():
            if batches := self._dispatcher.lease_evaluation(session, evaluation.ledger, now):
                return Work(batches, snapshot=snapshot)
        if not self._training or self.roster.shortfall(now):
            return None
        self.tally.start(now)
        return self._dispatcher.lease(session, self._round, now)

    def more(self, session: int, now: float) -> Work:
        """A further lease, for a replica whose batches so far can still count."""
        if not (self._training and self._ledger.held(session)) or self.roster.shortfall(now):
            return Work()
        ledgers = (evaluation.ledger for evaluation in self._evaluations.values())
        if self._pacing.round_steps is None and any(ledger.has_free() for ledger in ledgers):
            return Work()  # nothing else would ever bring it to ask for an evaluation
        self._dispatcher.clock(session, now)
        return self._dispatcher.lease(session, self._round, now, again=True) or Work()

    def may_exchange(self, session: int) -> bool:
        limit = self._pacing.max_exchanges
        if limit is None or len(self._exchanging) < limit or not self._training:
            self._exchanging.add(session)
        return session in self._exchanging

    def patience(self, session: int) -> float:
        return self._dispatcher.patience(session)

    def measured(self, norm: float, now: float) -> None:
        """The answer to a `Measure` commit, from all shards."""
        self._measuring = False
        if self._training:
            if not math.isfinite(norm):
                self._spoil_round()
            self._close_round(now, norm)

    # What to report.

    def standing(self) -> Standing:
        """As of the last update: a round that is still open counts for nothing."""
        if self._pacing.round_steps is not None:
            return replace(self.tally.standing, frontier=self._round.start, settled=[])
        settled = sorted(self._ledger.settled)
        return replace(self.tally.standing, frontier=self._ledger.frontier, settled=settled)

    def reason(self, now: float) -> str:
        """What the run is waiting for, if anything."""
        if self._over:
            return "saving the checkpoint"
        if self._training and (shortfall := self.roster.shortfall(now)):
            return shortfall
        if self._measuring:
            return ""
        for session, grant in self._dispatcher.grants.items():
            if now - grant.since > _SLOW_SECONDS and (held := grant.ledger.held(session)):
                kind = "batch" if grant.ledger is self._ledger else "evaluation batch"
                name = self.roster.members[session].name
                return f"{name} has been busy with {kind} {held[0]} for {now - grant.since:.0f} s"
        return "" if self._training else "evaluating"

    def _emit(self, commit: commits.Commit) -> int:
        self._outbox.append(commit)
        self.commit += 1
        return self.commit

    def _next_round(self) -> range:
        if self._pacing.round_steps is None:
            return range(self._plan.total_batches)
        step = self._plan.step_of(self._ledger.frontier)
        return self._plan.batches_of(step, self._pacing.round_steps)

    def _settle(self, session: int, push: Push, batches: list[int], now: float) -> None:
        self._ledger.settle(batches)
        if not push.diverged:
            weight = sum(result.weight for result in push.results)
            samples = sum(len(self._plan.positions(batch)) for batch in batches)
            first = min(batches)
            self._emit(commits.Accept(session, push.sequence, first, weight, samples, push.mask))
            self._accepted += push.results
            self._groups_json = push.groups_json
        elif self._pacing.all_or_nothing:
            self._spoil_round()
        else:
            self._spoiled += len(batches)
            self._count_skip(self._plan.step_of(min(batches)))
        if self._pacing.round_steps is None or self._ledger.frontier >= self._round.stop:
            if self._accepted and self._pacing.measures_norm:
                self._measuring = True
                self._emit(commits.Measure())
            else:
                self._close_round(now)

    def _spoil_round(self) -> None:
        self._ledger.settle([b for b in self._round if not self._ledger.is_settled(b)])
        self._emit(commits.Discard())
        self._accepted, self._spoiled = [], len(self._round)
        self._count_skip(self._plan.step_of(self._round.start))

    def _count_skip(self, step: int) -> None:
        self._skips_in_a_row += 1
        if self._skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            self._diverge(f"{MAX_SKIPS_IN_A_ROW} results in a row, up to step {step},")

    def _diverge(self, which: str) -> None:
        self._training = False
        self.failure = (
            f"training diverged: {which} held NaN or infinity; "
            "lower solver.lr, set solver.clip_norm, or check the data"
        )

    def _close_round(self, now: float, norm: float | None = None) -> None:
        before = self.tally.steps
        if self._accepted:
            self._emit(commits.Update(self._groups_json, len(self.roster.members), norm))
            self.version += 1
            self._skips_in_a_row = 0
        self.tally.apply(sorted(self._accepted, key=lambda result: result.batch), now)
        self.tally.skip(self._spoiled, now)
        self._accepted, self._spoiled = [], 0
        self._round = self._next_round()
        self.news += 1
        spec, steps = self._plan.spec, self.tally.steps
        if self._ledger.is_done and not self.tally.standing.samples and self._training:
            self._diverge(f"every result, up to step {steps - 1},")
        if not self._training:
            return
        if self._ledger.is_done:
            self.stop()
            return
        self._evaluate_if_due(before)
        if spec.checkpoint.interval is None:
            due = now - self._saved_time >= CHECKPOINT_SECONDS
        else:
            due = _crosses(spec.checkpoint.interval, self._saved_step, steps)
        if due and self._saving is None:
            self._saving = self._emit(commits.Save())
            self.cuts[self._saving] = Cut(self.standing())
            self._saved_step, self._saved_time = steps, now

    def _evaluate_if_due(self, since_step: int) -> None:
        settings = self._plan.spec.eval
        if _crosses(settings.interval, since_step, self.tally.steps):
            self._evaluate(min(settings.batches, self._plan.eval_batches))

    def _evaluate(self, batches: int) -> None:
        if batches:
            snapshot = self._emit(commits.Snapshot())
            self._evaluations[snapshot] = Evaluation(self.tally.steps, batches)
            self.news += 1

    def _end_if_evaluated(self) -> None:
        complete = self.tally.steps == self._plan.total_steps
        # A run that is being stopped does not wait for a worker to turn up.
        evaluated = not self._evaluations or not (complete or self.roster.members)
        if evaluated and not self._training:
            self._end(complete)

    def _end(self, complete: bool) -> None:
        if not (self._over or self.failure):
            self._over = True
            commit = self._emit(commits.Save(weights_only=complete))
            self.cuts[commit] = Cut(self.standing(), last=True, complete=complete)
            self.news += 1


def _crosses(interval: int, before: int, after: int) -> bool:
    return interval > 0 and after // interval > before // interval
