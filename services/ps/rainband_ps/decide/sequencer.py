"""Shard 0's decisions: what counts, in which order, and who does what next.

The sequencer sees no tensors and has no threads, sockets or clock. Calls go in with the time;
commits come out of `log`, for every shard to apply.
"""

import enum
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from rainband.errors import StateError
from rainband.job.blueprint import Blueprint
from rainband.job.plan import Plan
from rainband.job.position import RunPosition
from rainband.job.reasons import Waiting
from rainband_ps.decide import log as commits
from rainband_ps.decide.dispatcher import Dispatcher
from rainband_ps.decide.evaluation import Evaluations
from rainband_ps.decide.lead import Lead
from rainband_ps.decide.ledger import Ledger
from rainband_ps.decide.pacing import Pacing
from rainband_ps.decide.referee import Referee
from rainband_ps.decide.roster import Member, Roster
from rainband_ps.decide.saver import Saver
from rainband_ps.decide.tally import Tally
from rainband_ps.decide.turns import BatchResult, Push, Score, Verdict, Work

MAX_SKIPS_IN_A_ROW = 10
_SLOW_SECONDS = 10.0
_LAST_WORD_SECONDS = 30.0


class Phase(enum.Enum):
    TRAINING = enum.auto()
    MEASURING = enum.auto()
    """The round's pushes are in, and its update waits for the shards to report its norm."""
    FINISHING = enum.auto()
    """Training is complete. The final evaluation and the workers' loops have yet to end."""
    STOPPING = enum.auto()
    """The same, for a run that was told to stop."""
    ENDED = enum.auto()
    """The generation's last checkpoint has been taken."""
    FAILED = enum.auto()
    """Nothing counts any more. The coordinator will have it saved as it is."""


_TRAINING = (Phase.TRAINING, Phase.MEASURING)
_CONCLUDING = (Phase.FINISHING, Phase.STOPPING)
_LIVE = (*_TRAINING, *_CONCLUDING)


class Sequencer:
    """If the blueprint `winds_up`, the run ends only once the workers that were told so have left.

    The code after such a loop's last step may still change the model, as a clamp does. So the
    worker that made the last push has the last word, before the final evaluation.
    """

    def __init__(
        self,
        plan: Plan,
        pacing: Pacing,
        position: RunPosition,
        now: float,
        blueprint: Blueprint,
        saver: type[Saver],
    ) -> None:
        self._plan = plan
        self._pacing = pacing
        self._ledger = Ledger(plan.total_batches, position.frontier, position.settled)
        self.log = commits.Log()
        self.roster = Roster(plan.spec.min_workers, gather=position.frontier == 0)
        self._dispatcher = Dispatcher(plan, pacing, self._ledger, self.roster.is_overdue)
        self.referee, self.lead = Referee(self._ledger, self.roster), Lead(self.roster)
        self.tally = Tally(plan, position)
        self.saver = saver(plan.spec.checkpoint, self.log, self.position, self.tally.steps, now)
        self._evaluations = Evaluations(
            plan, self.tally, self.log, self.roster, blueprint.joins_outputs
        )
        self.outputs_of = self._evaluations.outputs_of
        self.version = 0
        self._phase = Phase.TRAINING
        self.failure: str | None = None
        """Why, once it has failed."""
        self.news = 0
        """Rises whenever a worker that was told to wait should ask again."""
        self._round = pacing.rounds.next_round(plan, self._ledger)
        self._applied = position.frontier, position.settled
        """The ledger as of the last update."""
        self._accepted: list[BatchResult] = []
        self._spoiled = 0
        self.groups_json = ""
        """Of the latest push that counted."""
        self._skips_in_a_row = 0
        self._blueprint = blueprint
        self.speaker: int | None = None
        """The session that is to have the last word."""
        self._asked_at: float | None = None
        self._told_done: set[int] = set()
        self.is_winding_down = False
        """The generation is about to end, so no more training batches are leased."""
        self._is_told_to_stop = self._is_push_waiting = self._awaits_evaluation = False
        self._check_something_counted()
        if self._is_trained:
            self._end_training()
        else:  # an evaluation may have been under way when the checkpoint was taken
            self._evaluations.start_if_due()

    # What the coordinator says.

    def reseat(self, seats: Collection[int], last_seat: int, now: float) -> None:
        for session in self.roster.reseat(seats, last_seat, now):
            self.close(session)
        self.news += 1

    def apply_what_is_in(self, now: float) -> None:
        """Before training ends in the middle of a round: the replicas that have been pushed."""
        if self.is_training and self._accepted and not self._pacing.all_or_nothing:
            self._close_round(now)

    def pause(self) -> None:
        """Ends the generation at once, with a checkpoint."""
        if self._phase is not Phase.ENDED:
            self._end()

    def save(self, step: int, now: float) -> None:
        """Takes a checkpoint, unless one has been taken at `step` or later."""
        if self._phase in _LIVE:
            self.saver.save_if_older(step, self.tally.steps, now)

    def await_evaluation(self, awaits: bool) -> None:
        """Whether even a stop for good waits for a worker to turn up."""
        if awaits != self._awaits_evaluation:
            self._awaits_evaluation = awaits
            self._end_if_finished()

    def stop(self, now: float, for_good: bool = False) -> None:
        """Ends training; the generation ends after the final evaluation.

        A stop that is `for_good` is not rolled back, so it saves first, and it awaits no newcomer.
        """
        self.apply_what_is_in(now)
        was_training, is_news = self.is_training, for_good and not self._is_told_to_stop
        self._is_told_to_stop |= for_good
        if was_training:
            self._phase = Phase.STOPPING
        if self.failure:
            if for_good:
                self.pause()
        elif self._phase in _CONCLUDING and (was_training or is_news):
            if is_news and self.roster.members:
                self.saver.save_now(self.tally.steps, now)
            self._conclude()

    # What workers say.

    def open(self, seat: int, name: str, now: float) -> int:
        if not self.roster.admits(seat):
            raise StateError(f"seat {seat} has been taken from {name}")
        for session in self.roster.sessions_of(seat):
            self.close(session)
        session = self.log.emit(commits.Open())
        self.roster.add(session, Member(seat, name, len(self.tally.evaluations)), now)
        self._dispatcher.add(session)
        self.news += 1
        return session

    def close(self, session: int) -> None:
        if self.roster.members.pop(session, None):
            self._dispatcher.remove(session)
            self.log.emit(commits.Close(session))
            self.news += 1
            self.last_word(session, None)
            self._end_if_finished()

    def last_word(self, session: int, push: Push | None) -> None:
        if session == self.speaker:
            self.speaker = None
            if self._phase in _CONCLUDING:
                if push:
                    self.log.emit(commits.Amend(session, push.sequence))
                    self.version += 1
                self._conclude()

    def wind_up(self, session: int, now: float) -> None:
        if self.lead.falls_to(session, now):
            self.lead.has_wound_up = True
            self._end_if_finished()

    def can_judge(self, session: int, push: Push, now: float) -> bool:
        """If not, the push should wait; ask again on `news`, or after a while."""
        grants, seat = self._dispatcher.grants, self.roster.members[session].seat
        if session not in grants or not self.is_training:
            return True
        took, is_alone = now - grants[session].since, len(grants) == 1
        can = self.referee.can_judge(seat, push, took, is_alone, now)
        self.news += can and self._is_push_waiting
        self._is_push_waiting = not can
        return can

    def push(self, session: int, push: Push, now: float, is_stale: bool = False) -> Verdict:
        batches = [result.batch for result in push.results]
        limit = self._pacing.max_staleness
        is_stale |= limit is not None and self.version - push.version > limit
        if not (self.is_training and batches and self._ledger.may_settle(session, batches)):
            verdict = Verdict.LATE
        elif is_stale or not self.referee.stands(self.roster.members[session].seat, push, now):
            verdict = Verdict.STALE
        else:
            verdict = Verdict.SKIPPED if push.diverged else Verdict.ACCEPTED
            self._settle(session, push, batches, now)
        if push.keep_leases:
            self._ledger.release(session, batches)
            self.news += 1
        else:
            self._dispatcher.clock(session, now, push.compute_seconds)
            self.release(session)
        return verdict

    def score(self, session: int, scores: Sequence[Score], now: float) -> None:
        # Once it has ended, a worker may yet be saving the position as it was then.
        if scores and self._phase in _LIVE:
            self._evaluations.score(session, scores, now)
            if self._evaluations.failure:
                self.fail(self._evaluations.failure)
            if self._evaluations.is_out_of_patience:
                self._end_training()
            self._end_if_finished()

    def release(self, session: int) -> None:
        """The session is through with whatever it was given."""
        if self._dispatcher.release(session):
            self.news += 1

    def other_work(self, session: int, now: float) -> Work | None:
        """For a session that holds nothing: part of an evaluation, or word that all is done."""
        if self._phase is Phase.FAILED:
            return None
        if self._phase in _CONCLUDING and self.speaker is not None:
            self._asked_at = self._asked_at or now
            is_awaited = now < self._asked_at + _LAST_WORD_SECONDS
            if session == self.speaker or is_awaited or self.roster.is_excused(self.speaker, now):
                return Work(last_word=True) if session == self.speaker else None
            self.last_word(self.speaker, None)
        if self.has_ended or (self._phase in _CONCLUDING and not self._evaluations.open):
            self._told_done.add(session)
            return Work(done=True, too_late=self.has_ended)
        for snapshot, evaluation in self._evaluations.open.items():
            if evaluation.bars(session, now):
                continue
            ledger, window = evaluation.ledger, evaluation.window
            if batches := self._dispatcher.lease_evaluation(session, ledger, window, now):
                final, joins = self._evaluations.is_final(snapshot), evaluation.is_joining
                return Work(batches, snapshot, is_final=final, joins_outputs=joins)
        return None

    def lease(self, session: int, now: float, ready: Iterable[int] = ()) -> Work | None:
        """Training batches, for a session that holds nothing."""
        if not self.is_training or self.is_winding_down or self._evaluations.holds_training:
            return None
        self.tally.start(now)
        seat, referee = self.roster.members[session].seat, self.referee
        if batches := referee.case(seat, now):
            return self._dispatcher.lease_these(session, batches, now)
        if referee.is_sidelined(seat):
            return None
        window, doubted = self._evaluations.within_reach(self._round), referee.doubted(seat)
        return self._dispatcher.lease(session, window, now, ready=ready, shun=doubted)

    def more(self, session: int, now: float) -> Work:
        """A further lease, for a replica whose batches so far can still count."""
        if not self._may_extend(session, now):
            return Work()
        self._dispatcher.clock(session, now)
        window = self._evaluations.within_reach(self._round)
        return self._dispatcher.lease(session, window, now, again=True) or Work()

    def in_hand(self, session: int) -> int:
        """How many batches it has been given, and has yet to hand in."""
        grant = self._dispatcher.grants.get(session)
        return grant.count if grant else 0

    def has_unsent(self, session: int) -> bool:
        """Whether its worker may have trained something that it has yet to push."""
        return self.is_training and bool(self._ledger.held(session))

    def redo_round(self) -> None:
        """One of the pushes that have counted in it should not have."""
        if self._phase is Phase.TRAINING and self._accepted:
            self._ledger.reopen([result.batch for result in self._accepted])
            self.log.emit(commits.Discard())
            self._accepted = []
            self.news += 1

    def patience(self, session: int) -> float:
        return self._dispatcher.patience(session)

    def measured(self, norm: float, now: float) -> None:
        """The answer to a `Measure` commit, from all shards."""
        if self._phase is Phase.MEASURING:
            self._phase = Phase.TRAINING
            if not math.isfinite(norm):
                self._spoil_round()
            self._close_round(now, norm)

    def fail(self, reason: str) -> None:
        self._phase, self.failure = Phase.FAILED, self.failure or reason

    # What to report.

    @property
    def choice(self) -> str:
        """The values that have been chosen from measurements, if any."""
        return ""

    def has_closed(self, session: int, round_number: int, now: float) -> bool:
        """Whether a pull of that round's fragments may be answered. Ask again as for a turn."""
        return True

    @property
    def is_training(self) -> bool:
        return self._phase in _TRAINING

    @property
    def has_ended(self) -> bool:
        return self._phase is Phase.ENDED

    @property
    def is_evaluating(self) -> bool:
        return bool(self._evaluations.open) or (self._phase in _CONCLUDING and bool(self.speaker))

    @property
    def is_complete(self) -> bool:
        """Nothing is left to train or to evaluate."""
        is_open = self._evaluations.open or self.speaker is not None
        return self._is_trained and not (is_open or self.failure)

    def overdue(self, now: float) -> list[int]:
        """By seat. A loop may take as long as it likes to return, until the run is stopped."""
        members = self.roster.members
        excused = set() if self._is_told_to_stop else self._told_done & members.keys()
        seats = {members[session].seat for session in excused}
        return [seat for seat in self.roster.attendance.overdue(now) if seat not in seats]

    def position(self) -> RunPosition:
        """As of the last update: a round that is still open counts for nothing."""
        frontier, settled = self._applied
        return replace(self.tally.position, frontier=frontier, settled=settled)

    def reason(self, now: float) -> str:
        """What the run is waiting for, if anything."""
        if self._phase not in _LIVE:
            return "saving the checkpoint"
        if self.is_training and (shortfall := self.roster.shortfall(now)):
            return shortfall
        if self._phase is Phase.MEASURING:
            return ""
        for session, grant in self._dispatcher.grants.items():
            if now - grant.since > _SLOW_SECONDS and (held := grant.ledger.held(session)):
                kind = "batch" if grant.ledger is self._ledger else "evaluation batch"
                name = self.roster.members[session].name
                return f"{name} has been busy with {kind} {held[0]} for {now - grant.since:.0f} s"
        if self.is_training:
            return self.referee.reason(now)
        if self.is_evaluating:
            return "evaluating"
        return Waiting("waiting for the training loops to return")

    @property
    def _is_trained(self) -> bool:
        return self.tally.steps == self._plan.total_steps or self._evaluations.is_out_of_patience

    @property
    def _lacks_files(self) -> bool:
        return self._blueprint.awaits_lead and not self.lead.has_wound_up

    def _may_extend(self, session: int, now: float) -> bool:
        if not (self.is_training and self._ledger.held(session)):
            return False
        if self.is_winding_down or self.roster.shortfall(now):
            return False
        ledgers = (evaluation.ledger for evaluation in self._evaluations.open.values())
        has_case = bool(self.referee.case(self.roster.members[session].seat, now))
        return self._pacing.rounds.may_extend(has_case or any(map(Ledger.has_free, ledgers)))

    def _acceptance(self, session: int, push: Push) -> commits.Accept:
        weight = sum(result.weight for result in push.results)
        samples = sum(result.samples_in(self._plan) for result in push.results)
        first = min((result.batch for result in push.results), default=0)
        return commits.Accept(session, push.sequence, first, weight, samples, push.mask)

    def _settle(self, session: int, push: Push, batches: list[int], now: float) -> None:
        self._ledger.settle(batches)
        if not push.diverged:
            if push.has_tensors:
                self.log.emit(self._acceptance(session, push))
            self._compare_rates(push.results[0])
            self._accepted += push.results
            if not self._pacing.all_or_nothing:
                self._skips_in_a_row = 0
            if self._blueprint.winds_up:
                self.speaker = session
            self.groups_json = push.groups_json
        elif self._pacing.all_or_nothing:
            self._spoil_round()
        else:
            self._spoiled += len(batches)
            self._count_skip(self._plan.step_of(min(batches)))
        if self._pacing.rounds.is_update_due(self._ledger, self._round) and not self.failure:
            if self._accepted and self._pacing.measures_norm:
                self._phase = Phase.MEASURING
                self.log.emit(commits.Measure())
            else:
                self._close_round(now)

    def _compare_rates(self, result: BatchResult) -> None:
        rates = [result.rate, *(earlier.rate for earlier in self._accepted[:1])]
        if self._pacing.all_or_nothing and not math.isclose(rates[0], rates[-1], rel_tol=1e-6):
            self.fail(
                f"two workers set different rates for step {self._plan.step_of(result.batch)}, "
                f"{rates[0]:g} and {rates[-1]:g}; work the rate out from run.step_index alone, or "
                "set mode.optimizer_on to workers and change it in a hook's after_step"
            )

    def _spoil_round(self) -> None:
        self._ledger.settle([b for b in self._round if not self._ledger.is_settled(b)])
        self.log.emit(commits.Discard())
        self._accepted, self._spoiled = [], len(self._round)
        self._count_skip(self._plan.step_of(self._round.start))

    def _count_skip(self, step: int) -> None:
        self._skips_in_a_row += 1
        if self._skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            self._diverge(f"{MAX_SKIPS_IN_A_ROW} results in a row, up to step {step},")

    def _check_something_counted(self) -> None:
        if self.tally.steps == self._plan.total_steps and not self.tally.position.samples:
            self._diverge(f"every result, up to step {self.tally.steps - 1},")

    def _diverge(self, which: str) -> None:
        self.fail(
            f"training diverged: {which} held NaN or infinity; "
            "lower solver.lr, set solver.clip_norm, or check the data"
        )

    def _close_round(self, now: float, norm: float | None = None) -> None:
        if self._accepted:
            self.log.emit(commits.Update(self.groups_json, len(self.roster.members), norm))
            self.version += 1
            self._skips_in_a_row = 0
        self.tally.apply(sorted(self._accepted, key=lambda result: result.batch), now)
        self.tally.skip(self._spoiled, now)
        self._accepted, self._spoiled = [], 0
        self._applied = self._ledger.frontier, sorted(self._ledger.settled)
        self._round = self._pacing.rounds.next_round(self._plan, self._ledger)
        self._go_on(now)

    def _go_on(self, now: float) -> None:
        """After batches have taken effect."""
        self.news += 1
        self._check_something_counted()
        if self._is_trained:
            self._end_training()
        elif self.is_training:
            self._evaluations.start_if_due()
            self.saver.save_if_due(self.tally.steps, now)

    def _end_training(self) -> None:
        if self.is_training:
            self._phase = Phase.FINISHING
            self._conclude()

    def _conclude(self) -> None:
        if self.speaker is None:
            self._evaluations.conclude()
        self._end_if_finished()

    def _end_if_finished(self) -> None:
        self.news += 1
        present = self.roster.members.keys()
        # A run that is being stopped does not wait for a worker to turn up, unless it is told to.
        may_wait = (self._is_trained and not self._is_told_to_stop) or self._awaits_evaluation
        evaluated = not self.is_evaluating or not (may_wait or present)
        wound_up = not (self._blueprint.winds_up and present) or (
            bool(self._told_done) and present.isdisjoint(self._told_done)
        )
        delivered = not (self._lacks_files and (may_wait or present))
        if evaluated and wound_up and delivered and self._phase in _CONCLUDING:
            self._evaluations.revert()
            self._end()

    def _end(self) -> None:
        complete = self.is_complete and (self._is_told_to_stop or not self._lacks_files)
        self.saver.end(complete, stopped=self._phase is Phase.STOPPING and not complete)
        self._phase = Phase.ENDED
        self.news += 1
