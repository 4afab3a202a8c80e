"""The life of one run: every change of its state, and what people are told about it."""

from collections.abc import Sequence

from rainband.errors import SpecError, StateError
from rainband.job.judging import early_stopping_remarks
from rainband.text import counted
from rainband_coordinator.decide.absence import Absences
from rainband_coordinator.decide.data_vote import DataVote
from rainband_coordinator.decide.extension import Extension
from rainband_coordinator.decide.reach import Reach
from rainband_coordinator.decide.records import (
    ACTIVE,
    Checkpoint,
    Concerns,
    Event,
    Failure,
    Intent,
    Node,
    Origin,
    Progress,
    Run,
    Seat,
    ShardPlace,
    State,
)
from rainband_coordinator.decide.stalls import Stalls
from rainband_coordinator.decide.strikes import Strikes
from rainband_coordinator.decide.suspensions import Suspensions

MAX_SHARD_FAILURES = 5
MAX_SERVER_LOSSES = 8
EVALUATION_WAIT_SECONDS = 60.0
"""A stopped trial goes unevaluated once its sweep has had no nodes for this long."""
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
        self._notices: Sequence[str] = ()
        self.concerns, self.reach, self.absences = Concerns(), Reach(), Absences(run)
        self.unplaced_at: float | None = None
        """Since when it has been waiting for a server, to save what its workers hold."""
        self.suspensions, self.data_vote, self.stalls = Suspensions(), DataVote(run), Stalls()
        self.failed_at = 0.0
        """When a trainer last did."""
        self.spares = 0
        """How many spare workers it could use beyond its own."""
        self.has_spare = False
        self.shard_strikes, self._server_losses = Strikes(), Strikes()
        self.dismissed_at: dict[int, float] = {}
        """By seat."""
        self._has_salvaged = False
        self._unserved_since: float | None = None
        self.save_step = 0
        """Someone is waiting for a checkpoint of this step, or of a later one."""

    # What people ask for.

    def pause(self) -> None:
        self._require("pause", *ACTIVE)
        if self.run.intent == Intent.STOP or self.run.awaits_evaluation:
            raise StateError(f"cannot pause {self.run.name}: it is being stopped")
        self.halt(Intent.PAUSE)

    def stop(self) -> None:
        """A trial that `awaits_evaluation` has been stopped once, and now waits no longer."""
        self._require("stop", *ACTIVE, State.PAUSED)
        self.halt(Intent.STOP)

    def resume(self) -> None:
        run = self.run
        if run.intent == Intent.PAUSE:  # its shards are saving already, and will be placed anew
            run.intent, self.dirty = Intent.MOVE, True
        elif run.state == State.COMPLETED and run.is_extendable:
            raise StateError(
                f"cannot resume {run.name}: it is completed; give it a larger epochs or max_steps"
            )
        else:
            self._require("resume", State.PAUSED, State.FAILED)
            self._requeue()

    def extend(self, extension: Extension) -> None:
        """Resumes the run with another length."""
        run = self.run
        self._respecify(extension.spec_json)
        run.progress = run.progress.model_copy(update={"total_steps": extension.total_steps})
        self._requeue()
        for notice in extension.notices:
            self.tell("notice", notice)

    def scale(self, workers: int) -> None:
        run, spec = self.run, self.run.spec
        self._require("scale", *ACTIVE, State.PAUSED)
        refusal = f"cannot scale {run.name} to {counted(workers, 'worker')}"
        if workers < spec.min_workers:
            raise SpecError(f"{refusal}: its min_workers is {spec.min_workers}; pause it instead")
        if workers > spec.workers:
            raise SpecError(
                f"{refusal}: its workers is {spec.workers}, and that sets the batches in a step; "
                f"start a larger run from this one with --weights run:{run.id}"
            )
        run.worker_limit = workers
        self.tell("notice", f"scaled to at most {counted(workers, 'worker')}")

    def want_checkpoint(self) -> None:
        self.save_step, self.dirty = self.run.progress.steps, True

    # Workers.

    def seat(self, node: Node) -> None:
        run = self.run
        run.last_seat += 1
        # A stored run may have begun with no word of its data, and so have nothing to compare with.
        held = bool(run.data_groups or not run.origin)
        is_early = not run.progress.frontier
        run.seats[run.last_seat] = Seat(**node.place, held=held, is_early=is_early)
        self.tell("worker_joined", node=node.name)

    def approve(self, seat: int) -> None:
        self.run.seats[seat].held, self.dirty = False, True
        self.data_vote.views.pop(seat, None)

    def note_spare(self, has_spare: bool) -> None:
        self.dirty |= has_spare != self.has_spare and bool(self.run.shards)
        self.has_spare = has_spare

    def dismiss(self, seat: int, now: float) -> None:
        self.run.seats[seat].leaving = self.dirty = True
        self.dismissed_at[seat] = now

    def unseat(self, seat: int, why: str) -> None:
        self.dismissed_at.pop(seat, None)
        self.data_vote.views.pop(seat, None)
        self.tell("worker_left", why, self.run.seats.pop(seat).name)

    def unseat_all(self, why: str) -> None:
        self.run.away = {}
        for seat in list(self.run.seats):
            self.unseat(seat, why)

    def miss(self, node: Node) -> None:
        """It is away."""
        run = self.run
        for number, seat in list(run.seats.items()):
            if seat.node == node.id:
                self.unseat(number, "lost")
                if not seat.held:
                    run.away[number] = seat
        if node.id in run.nodes and not node.has_hung_up:
            self.tell("notice", f"{node.name} does not answer, and may be cut off", node.name)

    def welcome_back(self, node: Node, was_away: bool, now: float) -> None:
        run = self.run
        for number in [number for number, seat in run.away.items() if seat.node == node.id]:
            run.seats = dict(sorted([*run.seats.items(), (number, run.away.pop(number))]))
            self.tell("worker_joined", node=node.name)
        for shard in run.shards:
            if shard.node == node.id and shard.address != node.address:
                shard.address = node.address
                self.tell("notice", f"{node.name} is now at {node.shown_address}", node.name)
        if was_away and node.id in run.nodes:
            self.absences.note_return(node, now)
            self.tell("notice", f"{node.name} is back", node.name)

    def lose_node(self, node: Node, is_heaviest: bool, now: float) -> None:
        """The run that `is_heaviest` on a server is the one that may have exhausted its memory."""
        run = self.run
        self.suspensions.forget(node.id)
        for number in [number for number, seat in run.all_seats.items() if seat.node == node.id]:
            if not run.away.pop(number, None):
                self.unseat(number, "lost")
            self.tell("notice", f"{node.name} was lost; its batches go to the others", node.name)
        if any(shard.node == node.id for shard in run.shards):
            if is_heaviest:
                self._server_losses.add(run.progress.frontier, now)
            self._roll_back(f"{node.name} was lost")
            if self._server_losses.in_a_row >= MAX_SERVER_LOSSES and run.state in ACTIVE:
                message = (
                    f"{MAX_SERVER_LOSSES} servers in a row died while they held it, perhaps for "
                    "lack of memory; add servers and raise shards, or resume it"
                )
                self.give_up(Failure(message=message, node=node.name))

    def trainer_ended(self, seat: int, failure: Failure | None, now: float) -> None:
        run = self.run
        if (held := run.seats.get(seat)) is None:
            return
        self.unseat(seat, "failed" if failure else "left")
        if failure is None:
            return
        failure.node = held.name
        self.failed_at = now
        if failure.fatal or run.failing:
            self.give_up(failure)
        else:
            # One that cannot even start is of no use, and others would wait for it each time.
            failure.before_training |= run.origin is None and bool(failure.traceback)
            at_once = failure.before_training and bool(run.seats or not run.origin)
            is_news = not self.suspensions.has_record(held.node)
            self.suspensions.strike(held.node, failure, run.progress, now, at_once)
            if is_news and not self.suspensions.is_suspended(held.node):
                verb = "stopped" if run.is_ending else "is starting a new trainer"
                self.tell("notice", f"{held.name} {verb} after: {failure.message}", held.name)

    def reject(self, seat: int, why: str, now: float) -> None:
        """Suspends a worker whose trainer is alive, and wrong."""
        held = self.run.seats[seat]
        self.unseat(seat, "suspended")
        failure = Failure(message=why, node=held.name, before_training=True)
        self.suspensions.strike(held.node, failure, self.run.progress, now, at_once=True)

    @property
    def describing_seat(self) -> int | None:
        """The first worker's, until it has described the run and uploaded the model."""
        run = self.run
        return run.first_seat if run.first_seat in run.seats and not run.origin else None

    def found(self, origin: Origin, total_steps: int, spec_json: str) -> None:
        run = self.run
        self._respecify(spec_json)
        run.origin = origin
        run.progress = Progress(total_steps=total_steps)
        run.restore = run.saved = self.origin_checkpoint()
        self.dirty = True
        if not run.data_groups:
            for seat in run.seats:
                self.approve(seat)

    def begin_again(self) -> None:
        """From nothing, with another first worker. It must have no checkpoint."""
        run = self.run
        if run.origin:
            self.tell("notice", "beginning again, with the data that most workers see")
        self._unplace()
        run.origin, run.saved, run.away = None, None, {}
        run.progress, run.stats, run.failing_step, run.last_old_seat = Progress(), {}, 0, 0
        if run.intent:
            self._halted()

    # Servers.

    def origin_checkpoint(self) -> Checkpoint:
        progress = Progress(total_steps=self.run.progress.total_steps)
        return Checkpoint(name="", files=["origin"], progress=progress)

    @property
    def needs_checkpoint(self) -> bool:
        run = self.run
        return run.state in ACTIVE and run.origin is not None and run.restore is None

    def restore_from(self, checkpoint: Checkpoint) -> None:
        run = self.run
        run.restore = run.saved = checkpoint = self._at_this_length(checkpoint)
        self.dirty = True
        if not run.spec.mode.workers_step:  # or else shard 0 will say, once it has asked them
            run.progress = checkpoint.progress
            self.tell("notice", f"continuing from the checkpoint at step {run.progress.steps:,}")

    def began(self, step: int, worker: str) -> None:
        """From the state that this worker held, or with none from the checkpoint."""
        run = self.run
        run.begun, self.dirty = run.generation, True
        if run.generation > 1:
            source = f"{worker}'s state" if worker else "the checkpoint"
            self.tell("notice", f"continuing from {source} at step {step:,}", step=step)

    def ended(self, complete: bool, stopped: bool, lost: bool) -> None:
        """The shards have no more to do, and the newest checkpoint is all that there is."""
        run = self.run
        assert run.saved is not None
        reached, run.progress = run.progress.steps, run.saved.progress
        if stopped:
            self.halt(Intent.STOP)
        if complete:
            self._complete()
            return
        if lost:
            self.tell("notice", "no worker is left with the latest steps; rolling back")
            if run.intent == Intent.FAIL and not self._has_salvaged and reached > run.failing_step:
                self.tell("notice", "computing those steps again, to save them before it fails")
                run.intent, self.suspensions, self._has_salvaged = None, Suspensions(), True
            run.failing_step = reached
        self._halted()

    def place_anew(self, why: str) -> None:
        """On other servers, and with no step lost."""
        self.tell("notice", why)
        if self.run.spec.mode.workers_step:
            self._drop_shards()
        else:
            self.halt(Intent.MOVE)

    def place(self, servers: list[ShardPlace]) -> None:
        run = self.run
        run.generation += 1
        run.shards = servers
        run.saved_commit, self.dirty, self.unplaced_at = 0, True, None
        self.shard_reason = "loading the weights onto the servers"
        if len(servers) < (run.spec.shards or 0):
            wanted = f"{run.spec.shards} shards were asked for"
            self.tell("notice", f"{wanted}; using {len(servers)}, one on each server that is up")
        if run.state == State.QUEUED:
            self._enter(State.RUNNING)

    def halt(self, intent: Intent) -> None:
        """Tells the shards to save and end their generation."""
        run = self.run
        if run.failing and intent != Intent.MOVE:
            intent = Intent.FAIL
        if not run.intent or _URGENCY.index(intent) > _URGENCY.index(run.intent):
            run.intent, self.dirty = intent, True
        if not (run.shards or self.workers_hold_state):
            self._halted()

    @property
    def workers_hold_state(self) -> bool:
        """Between generations: a pause or a stop then takes one more, for them to save it."""
        run = self.run
        is_any_old = any(seat <= run.last_old_seat for seat in run.all_seats)
        return run.spec.mode.workers_step and is_any_old

    def halt_unsaved(self) -> None:
        """No server or worker has come for that generation."""
        self._halted()

    def await_evaluation(self, is_served: bool, now: float) -> None:
        """`is_served` says that a trial of its sweep has nodes, so that its own turn will come."""
        if is_served or not self.run.awaits_evaluation:
            self._unserved_since = None
        elif self._unserved_since is None:
            self._unserved_since = now
        elif now - self._unserved_since > EVALUATION_WAIT_SECONDS and not self.run.is_ending:
            self.tell("notice", "no worker or server is free, so it stops without an evaluation")
            self.halt(Intent.STOP)

    def is_current(self, generation: int) -> bool:
        return bool(self.run.shards) and generation == self.run.generation

    def shard_failed(self, failure: Failure, now: float) -> None:
        self.shard_strikes.add(self.run.progress.frontier, now)
        if failure.fatal or self.shard_strikes.in_a_row >= MAX_SHARD_FAILURES:
            self.fail(failure)
        else:
            self._roll_back(f"{failure.node} failed while {failure.message}")

    def lose_checkpoint(self, cause: str) -> None:
        """A node needs the newest one, and it is damaged. The next generation does without it."""
        self._roll_back(cause)

    def checkpointed(
        self, checkpoint: Checkpoint, commit: int, last: bool, complete: bool, stopped: bool
    ) -> None:
        """`stopped` says that a training loop has left early."""
        run = self.run
        if stopped:
            self.halt(Intent.STOP)
        if commit <= run.saved_commit:
            return
        run.saved, run.saved_commit = checkpoint, commit
        self.tell("checkpoint", step=checkpoint.progress.steps)
        if last:
            run.progress = checkpoint.progress
            if complete:
                self._complete()
            else:
                self._halted()
        elif run.failing and checkpoint.progress.steps >= run.failing_step:
            self.halt(Intent.FAIL)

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
        self._enter(State.FAILED)

    def hear_notices(self, notices: Sequence[str]) -> None:
        """Shard 0 repeats its latest in every report."""
        for text in notices:
            if text not in self._notices:
                self.tell("notice", text)
        self._notices = notices or self._notices

    def tell(self, kind: str, text: str = "", node: str = "", step: int | None = None) -> None:
        at = self.run.progress.steps if step is None else step
        self.events.append(Event(self.run.id, kind, text, node, at))
        self.dirty = True

    def _respecify(self, spec_json: str) -> None:
        if spec_json != self.run.spec_json:
            self.run.spec_json = spec_json
            vars(self.run).pop("spec", None)

    def _requeue(self) -> None:
        run = self.run
        if checkpoint := run.sound or run.saved:
            run.saved, run.sound = self._at_this_length(checkpoint), None
            run.progress = run.saved.progress
        run.failure, run.suspended, run.data_groups = None, {}, run.data_groups[:1]
        run.is_extendable, self.suspensions = False, Suspensions()
        self._enter(State.QUEUED)

    def _at_this_length(self, checkpoint: Checkpoint) -> Checkpoint:
        """It may be from before the run was extended, and then nothing in it is final any more."""
        progress, total = checkpoint.progress, self.run.progress.total_steps
        if progress.total_steps >= total:
            return checkpoint
        was_final = progress.eval and progress.eval_step is None
        marks: dict[str, int | None] = {"total_steps": total, "best_step": None}
        marks |= {"eval_step": progress.steps} if was_final else {}
        return checkpoint.model_copy(update={"progress": progress.model_copy(update=marks)})

    def _require(self, verb: str, *states: State) -> None:
        if self.run.state not in states:
            raise StateError(f"cannot {verb} {self.run.name}: it is {self.run.state}")

    @property
    def _workers_go_on(self) -> bool:
        run = self.run
        return run.spec.mode.workers_step and not run.is_ending

    def _roll_back(self, cause: str) -> None:
        outcome = "rolling back to the last checkpoint"
        if self.run.spec.mode.workers_step:
            outcome = "the workers hold the model, and will go on with the servers that are up"
        self.tell("notice", f"{cause}; {outcome}")
        self._drop_shards()

    def _drop_shards(self) -> None:
        self._unplace()
        if self._workers_go_on or not self.workers_hold_state:
            self._halted()

    def _unplace(self) -> None:
        run = self.run
        run.last_old_seat = max((n for n, s in run.all_seats.items() if not s.held), default=0)
        run.shards, run.restore, self.dirty, self.save_step = [], None, True, 0
        self.concerns = Concerns()

    def _complete(self) -> None:
        run = self.run
        run.is_extendable = run.spec.checkpoint.resumable
        self._enter(State.FAILED if run.failing else State.COMPLETED)

    def _halted(self) -> None:
        """The generation is over. Unless the workers go on, only what was saved counts."""
        run = self.run
        if run.saved is not None and not self._workers_go_on:
            run.progress = run.saved.progress
        self._unplace()
        intent, run.intent = run.intent, None
        if intent == Intent.STOP and self._needs_score:
            self.unseat_all("stopped")
            run.awaits_evaluation = True
            self._requeue()
            self.tell("notice", "evaluating its weights before it stops, for the sweep's ranking")
        elif intent in _GOALS:
            self._enter(_GOALS[intent])

    @property
    def _needs_score(self) -> bool:
        """A trial is ranked by the weights that it ends with. It gets one generation for that."""
        run, progress = self.run, self.run.progress
        if not (run.pool and progress.steps) or run.awaits_evaluation or run.has_eval_data is False:
            return False
        # The first release did not mark a paused run's evaluation as a periodic one.
        return not progress.eval or progress.eval_step is not None or run.state == State.PAUSED

    def _tell_of_early_stopping(self) -> None:
        run, progress = self.run, self.run.progress
        is_early = run.state == State.COMPLETED and progress.steps < progress.total_steps
        for remark in early_stopping_remarks(run.spec, best := progress.best_step, is_early):
            self.tell("notice", remark)
        if best is not None and best < progress.steps and progress.eval_step is None:
            # The final evaluation is of earlier weights, so no point of the curve has told of it.
            self.events.append(Event(run.id, "eval", step=best, values=progress.eval))

    def _enter(self, state: State) -> None:
        run = self.run
        run.state = state
        if state not in ACTIVE:
            self.unseat_all(str(state))
            run.shards, run.restore, run.intent, run.reason = [], None, None, ""
            run.awaits_evaluation = False
        if state == State.FAILED:
            run.failure, run.failing, run.suspended = run.failing, None, {}
            run.progress = run.saved.progress if run.saved else run.progress
        if state in (State.COMPLETED, State.STOPPED) and run.origin:
            self._tell_of_early_stopping()
        self.tell("state", str(state))
