"""One run's state machine, with all that the coordinator holds for the run while it is active.

`steering`, `seating`, `first_worker`, `gangs` and `generations` say what each event does to it.
"""

from collections.abc import Sequence

from rainband.job.judging import early_stopping_remarks
from rainband_coordinator.decide.absence import Absences
from rainband_coordinator.decide.data_vote import DataVote
from rainband_coordinator.decide.reach import Reach
from rainband_coordinator.decide.records import (
    ACTIVE,
    Concerns,
    Departure,
    Event,
    Failure,
    Intent,
    Run,
    Start,
    State,
)
from rainband_coordinator.decide.stalls import Stalls
from rainband_coordinator.decide.stopped_trials import needs_evaluation
from rainband_coordinator.decide.strikes import Strikes
from rainband_coordinator.decide.suspensions import Suspensions

_URGENCY = (Intent.MOVE, Intent.PAUSE, Intent.STOP, Intent.FAIL)
_GOALS = {Intent.PAUSE: State.PAUSED, Intent.STOP: State.STOPPED, Intent.FAIL: State.FAILED}


class Lifecycle:
    """`events` and `dirty` say what is to be stored; whoever does so resets them."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.events: list[Event] = []
        self.dirty = True
        self.shard_reason = ""
        """What shard 0 last said it was waiting for."""
        self.shard_notices: Sequence[str] = ()
        self.concerns, self.reach, self.absences = Concerns(), Reach(), Absences(run)
        self.unplaced_at: float | None = None
        """Since when it has been waiting for a server, to save what its workers hold."""
        self.suspensions, self.data_vote, self.stalls = Suspensions(), DataVote(run), Stalls()
        self.failed_at = 0.0
        """When a trainer last did."""
        self.spares = 0
        """How many spare workers it could use beyond its own."""
        self.has_spare = False
        """An idle worker could be seated."""
        self.shard_strikes, self.server_losses = Strikes(), Strikes()
        self.dismissed_at: dict[int, float] = {}
        """By seat."""
        self.has_salvaged = False
        """Steps that were lost as it failed have been computed again once, to be saved."""
        self.save_step = 0
        """Someone is waiting for a checkpoint of this step, or of a later one."""

    @property
    def describing_seat(self) -> int | None:
        """The first worker's, until it has described the run and uploaded the model."""
        run = self.run
        return run.first_seat if run.first_seat in run.seats and not run.origin else None

    @property
    def needs_checkpoint(self) -> bool:
        run = self.run
        return run.state in ACTIVE and run.origin is not None and run.restore is None

    @property
    def workers_hold_state(self) -> bool:
        """Between generations: a pause or a stop then takes one more, for them to save it."""
        run = self.run
        if run.gang:
            return bool(run.gang.start.seats)
        is_any_old = any(seat <= run.last_old_seat for seat in run.all_seats)
        return run.spec.mode.workers_step and is_any_old

    @property
    def workers_go_on(self) -> bool:
        run = self.run
        return run.spec.mode.workers_step and not run.is_ending

    def is_current(self, generation: int) -> bool:
        return bool(self.run.shards) and generation == self.run.generation

    def tell(self, kind: str, text: str = "", node: str = "", step: int | None = None) -> None:
        at = self.run.progress.steps if step is None else step
        self.events.append(Event(self.run.id, kind, text, node, at))
        self.dirty = True

    def want_checkpoint(self) -> None:
        self.save_step, self.dirty = self.run.progress.steps, True

    def respecify(self, spec_json: str) -> None:
        if spec_json != self.run.spec_json:
            self.run.spec_json = spec_json
            vars(self.run).pop("spec", None)

    def unseat(self, seat: int, why: Departure) -> None:
        self.dismissed_at.pop(seat, None)
        self.data_vote.views.pop(seat, None)
        self.tell("worker_left", str(why), self.run.seats.pop(seat).name)

    def unseat_all(self, why: Departure) -> None:
        self.run.away = {}
        for seat in list(self.run.seats):
            self.unseat(seat, why)

    def halt(self, intent: Intent) -> None:
        """Tells the shards to save and end their generation."""
        run = self.run
        if run.failing and intent != Intent.MOVE:
            intent = Intent.FAIL
        if not run.intent or _URGENCY.index(intent) > _URGENCY.index(run.intent):
            run.intent, self.dirty = intent, True
        if not (run.shards or self.workers_hold_state):
            self.end_generation()

    def give_up(self, failure: Failure) -> None:
        """Fails the run, once what it has trained has been saved."""
        run = self.run
        if run.state in ACTIVE:
            if run.failing is None:
                run.failing, run.sound = failure, run.saved if failure.fatal else None
            self.halt(Intent.FAIL)

    def fail(self, failure: Failure) -> None:
        """At once, for a run that cannot be saved."""
        self.run.failing = self.run.failing or failure
        self.enter(State.FAILED)

    def unplace(self) -> None:
        run = self.run
        run.last_old_seat = max((n for n, s in run.all_seats.items() if not s.held), default=0)
        run.shards, run.restore, self.dirty, self.save_step = [], None, True, 0
        self.concerns = Concerns()

    def end_generation(self) -> None:
        """Acts on the run's intent. Unless the workers go on, only what was saved counts."""
        run = self.run
        if run.saved is not None and not self.workers_go_on:
            run.progress = run.saved.progress
        self.unplace()
        intent, run.intent = run.intent, None
        if intent == Intent.STOP and needs_evaluation(run):
            self.unseat_all(Departure.STOPPED)
            run.awaits_evaluation = True
            self.requeue()
            self.tell("notice", "evaluating its weights before it stops, for the sweep's ranking")
        elif intent in _GOALS:
            self.enter(_GOALS[intent])

    def complete(self) -> None:
        run = self.run
        run.is_extendable = run.spec.checkpoint.resumable and not run.gang
        self.enter(State.FAILED if run.failing else State.COMPLETED)

    def requeue(self) -> None:
        """To go on from its last sound checkpoint, with a clean record."""
        run = self.run
        if checkpoint := run.sound or run.saved:
            run.saved, run.sound = checkpoint.at_length(run.progress.total_steps), None
            run.progress = run.saved.progress
        run.failure, run.suspended, run.data_groups = None, {}, run.data_groups[:1]
        run.is_extendable, self.suspensions = False, Suspensions()
        self.enter(State.QUEUED)

    def enter(self, state: State) -> None:
        run = self.run
        run.state = state
        if state not in ACTIVE:
            self.unseat_all(Departure(state))
            run.shards, run.restore, run.intent, run.reason = [], None, None, ""
            run.awaits_evaluation = False
            if gang := run.gang:
                gang.start, gang.failures, gang.repeats = Start(), 0, 0
        if state == State.FAILED:
            run.failure, run.failing, run.suspended = run.failing, None, {}
            run.progress = run.saved.progress if run.saved else run.progress
        if state in (State.COMPLETED, State.STOPPED) and run.origin:
            self._tell_of_early_stopping()
            self._adopt_result()
        else:
            run.result = None  # the code after the loop will run again
        self.tell("state", str(state))

    def _adopt_result(self) -> None:
        """The checkpoint keeps its own scores, for a longer run to go on from."""
        run = self.run
        if result := run.result:
            run.progress = run.progress.model_copy(update={"eval": result.eval, "eval_step": None})
            self.tell("notice", "the result is the model as the code after the loop has left it")
            if result.eval:
                self.events.append(
                    Event(run.id, "eval", step=run.progress.steps, values=result.eval)
                )

    def _tell_of_early_stopping(self) -> None:
        run, progress = self.run, self.run.progress
        is_early = run.state == State.COMPLETED and progress.steps < progress.total_steps
        for remark in early_stopping_remarks(run.spec, best := progress.best_step, is_early):
            self.tell("notice", remark)
        if best is not None and best < progress.steps and progress.eval_step is None:
            # The final evaluation is of earlier weights, so no point of the curve has told of it.
            self.events.append(Event(run.id, "eval", step=best, values=progress.eval))
