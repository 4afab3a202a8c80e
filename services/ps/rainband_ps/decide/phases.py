"""The phases of a generation, from training to its last checkpoint, and what ends each."""

import enum
from collections.abc import Sequence

from rainband.v1.shard_pb2 import Commit, Push, Score, Work
from rainband_ps.decide.run import Run
from rainband_ps.decide.saving import Saver

MAX_SKIPS_IN_A_ROW = 10
_FINAL_CHANGES_SECONDS = 30.0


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


class Phases:
    """If the blueprint `winds_up`, the run ends only once the workers that were told so have left.

    The code after such a loop's last step may still change the model, as a clamp does. So the
    worker that made the last push hands in its final changes, before the final evaluation.
    """

    def __init__(self, run: Run, saver: Saver) -> None:
        self._run, self._saver = run, saver
        self.current = Phase.TRAINING
        self.failure: str | None = None
        """Why, once it has failed."""
        self.is_winding_down = False
        """The generation is about to end, so no more training batches are leased."""
        self.last_pusher: int | None = None
        """The session whose final changes are awaited."""
        self.skips_in_a_row = 0
        self._changes_asked_at: float | None = None
        self._told_done: set[int] = set()
        self._is_told_to_stop = self._awaits_evaluation = False
        self._check_something_counted()
        if self._is_trained:
            self._end_training()
        else:  # an evaluation may have been under way when the checkpoint was taken
            run.evaluations.start_if_due()

    @property
    def is_training(self) -> bool:
        return self.current in _TRAINING

    @property
    def is_live(self) -> bool:
        return self.current in _LIVE

    @property
    def has_ended(self) -> bool:
        return self.current is Phase.ENDED

    @property
    def is_evaluating(self) -> bool:
        return bool(self._run.evaluations.open) or self._awaits_final_changes

    @property
    def is_complete(self) -> bool:
        """Nothing is left to train or to evaluate."""
        is_open = self._run.evaluations.open or self.last_pusher is not None
        return self._is_trained and not (is_open or self.failure)

    @property
    def may_lease(self) -> bool:
        """Of training batches."""
        is_held = self.is_winding_down or self._run.evaluations.holds_training
        return self.is_training and not is_held

    @property
    def returning(self) -> set[int]:
        """The sessions whose loops may take as long as they like to return."""
        is_hurried = self._is_told_to_stop and not self._awaits_evaluation
        return set() if is_hurried else self._told_done & self._run.roster.members.keys()

    # What training brings.

    def go_on(self, now: float) -> None:
        """After batches have taken effect."""
        run = self._run
        run.news += 1
        self._check_something_counted()
        if self._is_trained:
            self._end_training()
        elif self.is_training:
            run.evaluations.start_if_due()
            if run.save_timer.is_due(run.tally.steps, now):
                self._saver.save(now)

    def count_skip(self, step: int) -> None:
        self.skips_in_a_row += 1
        if self.skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            self._diverge(f"{MAX_SKIPS_IN_A_ROW} results in a row, up to step {step},")

    def fail(self, reason: str) -> None:
        self.current, self.failure = Phase.FAILED, self.failure or reason

    # What the coordinator or a worker's loop asks for.

    def export(self, step: int, now: float) -> None:
        """Takes a checkpoint, unless one has been taken at `step` or later."""
        if self.is_live and self._run.save_timer.step < step <= self._run.tally.steps:
            self._saver.save(now)

    def await_evaluation(self, awaits: bool) -> None:
        """Whether even a stop for good waits for a worker to turn up."""
        if awaits != self._awaits_evaluation:
            self._awaits_evaluation = awaits
            self._end_if_finished()

    def wind_down(self) -> None:
        """Where workers train replicas, which they are to hand in now."""
        if not (self._run.plan.mode.sends_gradients or self.is_winding_down):
            self.is_winding_down = True
            self._run.news += 1

    def pause(self) -> None:
        """Ends the generation at once, with a checkpoint."""
        if not self.has_ended:
            self._end()

    def stop(self, now: float, for_good: bool = False) -> None:
        """Ends training; the generation ends after the final evaluation.

        A stop that is `for_good` is not rolled back, so it saves first, and it awaits no newcomer.
        """
        was_training, is_news = self.is_training, for_good and not self._is_told_to_stop
        self._is_told_to_stop |= for_good
        if was_training:
            self.current = Phase.STOPPING
        if self.failure:
            if for_good:
                self.pause()
        elif self.current in _CONCLUDING and (was_training or is_news):
            if is_news and self._run.roster.members:
                self._saver.save_urgently(now)
            self._conclude()

    # The tasks other than training, and what comes of them.

    def task(self, session: int, now: float) -> Work | None:
        """For a session that holds nothing: final changes, an evaluation, or word of the end."""
        run = self._run
        if self.current is Phase.FAILED:
            return None
        if self._awaits_final_changes and (pusher := self.last_pusher):
            self._changes_asked_at = self._changes_asked_at or now
            if session == pusher:
                return Work(final_changes=True)
            is_early = now < self._changes_asked_at + _FINAL_CHANGES_SECONDS
            if is_early or run.roster.is_deadline_extended(pusher, now):
                return None
            self.take_final_changes(pusher, None)
        if self.has_ended or (self.current in _CONCLUDING and not run.evaluations.open):
            self._told_done.add(session)
            return Work(next_generation=True) if self.has_ended else Work(done=True)
        return run.evaluations.lease(session, run.dispatcher, now)

    def take_scores(
        self, session: int, scores: Sequence[Score], outputs: bytes, now: float
    ) -> None:
        evaluations = self._run.evaluations
        # Once it has ended, a worker may yet be saving the position as it was then.
        if scores and self.is_live:
            evaluations.score(session, scores, outputs, now)
            if evaluations.failure:
                self.fail(evaluations.failure)
            if evaluations.is_out_of_patience:
                self._end_training()
            self._end_if_finished()

    def take_final_changes(self, session: int, push: Push | None) -> None:
        if session == self.last_pusher:
            self.last_pusher = None
            if self.current in _CONCLUDING:
                if push:
                    amend = Commit.Amend(session=session, sequence=push.sequence)
                    self._run.log.emit(Commit(amend=amend))
                    self._run.version += 1
                self._conclude()

    def wind_up(self, session: int, now: float) -> None:
        if self._run.lead.falls_to(session, now):
            self._run.lead.has_wound_up = True
            self._end_if_finished()

    def close(self, session: int) -> None:
        """Ends the session, which may be all that the run was still waiting for."""
        self._run.remove_session(session)
        self.take_final_changes(session, None)
        self._end_if_finished()

    @property
    def _is_trained(self) -> bool:
        run = self._run
        return run.tally.steps == run.plan.total_steps or run.evaluations.is_out_of_patience

    @property
    def _awaits_final_changes(self) -> bool:
        return self.current in _CONCLUDING and self.last_pusher is not None

    @property
    def _lacks_files(self) -> bool:
        return self._run.blueprint.awaits_lead and not self._run.lead.has_wound_up

    def _check_something_counted(self) -> None:
        tally = self._run.tally
        if tally.steps == self._run.plan.total_steps and not tally.position.samples:
            self._diverge(f"every result, up to step {tally.steps - 1},")

    def _diverge(self, which: str) -> None:
        spec = self._run.plan.spec
        is_own = self._run.blueprint.own_optimizer
        rate = "the optimizer's rate" if is_own else "solver.lr"
        clip = "" if spec.solver.clip_norm else " set solver.clip_norm,"
        self.fail(
            f"training diverged: {which} held NaN or infinity; "
            f"lower {rate},{clip} or check the data"
        )

    def _end_training(self) -> None:
        if self.is_training:
            self.current = Phase.FINISHING
            self._conclude()

    def _conclude(self) -> None:
        if self.last_pusher is None:
            self._run.evaluations.conclude()
        self._end_if_finished()

    def _end_if_finished(self) -> None:
        run = self._run
        run.news += 1
        present = run.roster.members.keys()
        # A run that is being stopped does not wait for a worker to turn up, unless it is told to.
        may_wait = (self._is_trained and not self._is_told_to_stop) or self._awaits_evaluation
        evaluated = not self.is_evaluating or not (may_wait or present)
        wound_up = not (run.blueprint.winds_up and present) or (
            bool(self._told_done) and present.isdisjoint(self._told_done)
        )
        # A loop that has stopped the run itself has code after it, for a dead lead's successor.
        awaits_lead = may_wait or present or not self._is_told_to_stop
        delivered = not (self._lacks_files and awaits_lead)
        if evaluated and wound_up and delivered and self.current in _CONCLUDING:
            run.evaluations.revert()
            self._end()

    def _end(self) -> None:
        complete = self.is_complete and (self._is_told_to_stop or not self._lacks_files)
        self._saver.end(complete, stopped=self.current is Phase.STOPPING and not complete)
        self.current = Phase.ENDED
        self._run.news += 1
