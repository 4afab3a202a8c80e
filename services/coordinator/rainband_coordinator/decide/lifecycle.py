"""The life of one run: every change of its state, and what people are told about it."""

from collections import defaultdict

from rainband.errors import SpecError, StateError
from rainband.text import counted
from rainband_coordinator.decide.records import (
    ACTIVE,
    Checkpoint,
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
from rainband_coordinator.decide.strikes import Strikes

MAX_TRAINER_FAILURES = 3
MAX_SHARD_FAILURES = 5


class Lifecycle:
    """`events` and `dirty` say what is to be stored; whoever does so resets them."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.events: list[Event] = []
        self.dirty = True
        self.shard_reason = ""
        """What shard 0 last said it was waiting for."""
        self.trainer_strikes: defaultdict[str, Strikes] = defaultdict(Strikes)
        self.shard_strikes = Strikes()
        self.dismissed_at: dict[int, float] = {}
        """By seat."""
        self.save_step = 0
        """Someone is waiting for a checkpoint of this step, or of a later one."""

    # What people ask for.

    def pause(self) -> None:
        self._require("pause", *ACTIVE)
        if self.run.intent == Intent.STOP:
            raise StateError(f"cannot pause {self.run.name}: it is being stopped")
        self.halt(Intent.PAUSE)

    def stop(self) -> None:
        self._require("stop", *ACTIVE, State.PAUSED)
        self.halt(Intent.STOP)

    def resume(self) -> None:
        run = self.run
        if run.intent == Intent.PAUSE:  # its shards are saving already, and will be placed anew
            run.intent, self.dirty = Intent.MOVE, True
        else:
            self._require("resume", State.PAUSED, State.FAILED)
            run.failure = None
            self._enter(State.QUEUED)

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
        run.seats[run.last_seat] = Seat(node=node.id, name=node.name)
        self.tell("worker_joined", node=node.name)

    def dismiss(self, seat: int, now: float) -> None:
        self.run.seats[seat].leaving = self.dirty = True
        self.dismissed_at[seat] = now

    def unseat(self, seat: int, why: str) -> None:
        self.dismissed_at.pop(seat, None)
        self.tell("worker_left", why, self.run.seats.pop(seat).name)

    def lose_node(self, node: Node) -> None:
        run = self.run
        for number in [number for number, seat in run.seats.items() if seat.node == node.id]:
            self.unseat(number, "lost")
            self.tell("notice", f"{node.name} was lost; its batches go to the others", node.name)
        if any(shard.node == node.id for shard in run.shards):
            self._roll_back(f"{node.name} was lost")

    def trainer_ended(self, seat: int, failure: Failure | None, now: float) -> None:
        run = self.run
        if (held := run.seats.get(seat)) is None:
            return
        self.unseat(seat, "failed" if failure else "left")
        if failure is None:
            return
        failure.node = held.name
        strikes = self.trainer_strikes[held.node]
        strikes.add(run.progress.frontier, now)
        # Before the first step nothing is lost by giving up, and the error is seen sooner.
        hopeless = failure.fatal or (run.origin is None and bool(failure.traceback))
        if hopeless or strikes.in_a_row >= MAX_TRAINER_FAILURES:
            self.fail(failure)
        elif strikes.in_a_row == 1:
            text = f"{held.name} is starting a new trainer after: {failure.message}"
            self.tell("notice", text, held.name)

    @property
    def founder(self) -> int | None:
        """The seat that is to upload the model, until that is done."""
        return None if self.run.origin else min(self.run.seats, default=None)

    def found(self, origin: Origin, total_steps: int, spec_json: str) -> None:
        run = self.run
        if spec_json != run.spec_json:
            run.spec_json = spec_json
            vars(run).pop("spec", None)
        run.origin = origin
        run.progress = Progress(total_steps=total_steps)
        run.restore = run.saved = self.origin_checkpoint()
        self.dirty = True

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
        run.restore = run.saved = checkpoint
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
        run.progress = run.saved.progress
        if stopped:
            self.halt(Intent.STOP)
        if complete:
            self._enter(State.COMPLETED)
            return
        if lost:
            self.tell("notice", "no worker is left with the latest steps; rolling back")
        self._halted()

    def spread_out(self) -> None:
        self.tell("notice", "more servers are up; spreading out over them")
        self._halted()

    def place(self, servers: list[ShardPlace]) -> None:
        run = self.run
        run.generation += 1
        run.shards = servers
        run.saved_commit, self.dirty = 0, True
        self.shard_reason = "loading the weights onto the servers"
        if len(servers) < (run.spec.shards or 0):
            wanted = f"{run.spec.shards} shards were asked for"
            self.tell("notice", f"{wanted}; using {len(servers)}, one on each server that is up")
        if run.state == State.QUEUED:
            self._enter(State.RUNNING)

    def halt(self, intent: Intent) -> None:
        """Tells the shards to save and end their generation."""
        run = self.run
        if run.intent != Intent.STOP:
            run.intent, self.dirty = intent, True
        if not (run.shards or self.workers_hold_state):
            self._halted()

    @property
    def workers_hold_state(self) -> bool:
        """Between generations: a pause or a stop then takes one more, for them to save it."""
        run = self.run
        return run.spec.mode.workers_step and any(seat <= run.last_old_seat for seat in run.seats)

    def halt_unsaved(self) -> None:
        """There is no server or worker for that generation, and a pause or stop does not wait."""
        self._halted()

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
                self._enter(State.COMPLETED)
            else:
                self._halted()

    def fail(self, failure: Failure) -> None:
        self.run.failure = failure
        self._enter(State.FAILED)

    def tell(self, kind: str, text: str = "", node: str = "", step: int | None = None) -> None:
        at = self.run.progress.steps if step is None else step
        self.events.append(Event(self.run.id, kind, text, node, at))
        self.dirty = True

    def _require(self, verb: str, *states: State) -> None:
        if self.run.state not in states:
            raise StateError(f"cannot {verb} {self.run.name}: it is {self.run.state}")

    @property
    def _workers_go_on(self) -> bool:
        run = self.run
        return run.spec.mode.workers_step and run.intent not in (Intent.PAUSE, Intent.STOP)

    def _roll_back(self, cause: str) -> None:
        outcome = "rolling back to the last checkpoint"
        if self.run.spec.mode.workers_step:
            outcome = "the workers hold the model, and will go on with the servers that are up"
        self.tell("notice", f"{cause}; {outcome}")
        self._unplace()
        if self._workers_go_on or not self.workers_hold_state:
            self._halted()

    def _unplace(self) -> None:
        run = self.run
        run.last_old_seat = run.last_seat
        run.shards, run.restore, self.dirty, self.save_step = [], None, True, 0

    def _halted(self) -> None:
        """The generation is over. Unless the workers go on, only what was saved counts."""
        run = self.run
        if run.saved is not None and not self._workers_go_on:
            run.progress = run.saved.progress
        self._unplace()
        intent, run.intent = run.intent, None
        if intent in (Intent.PAUSE, Intent.STOP):
            self._enter(State.PAUSED if intent == Intent.PAUSE else State.STOPPED)

    def _enter(self, state: State) -> None:
        run = self.run
        run.state = state
        if state not in ACTIVE:
            for seat in list(run.seats):
                self.unseat(seat, str(state))
            run.shards, run.restore, run.intent, run.reason = [], None, None, ""
        self.tell("state", str(state))
