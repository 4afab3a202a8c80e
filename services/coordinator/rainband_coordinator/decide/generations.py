"""A run's generations: each starts from a checkpoint on some servers, and ends with another."""

from collections.abc import Sequence

from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.records import Checkpoint, Failure, Intent, ShardPlace, State
from rainband_coordinator.decide.suspensions import Suspensions

MAX_SHARD_FAILURES = 5


def restore_from(life: Lifecycle, checkpoint: Checkpoint) -> None:
    run = life.run
    run.restore = run.saved = checkpoint = checkpoint.at_length(run.progress.total_steps)
    life.dirty = True
    if not run.spec.mode.workers_step:  # or else shard 0 will say, once it has asked them
        run.progress = checkpoint.progress
        life.tell("notice", f"continuing from the checkpoint at step {run.progress.steps:,}")


def place(life: Lifecycle, servers: list[ShardPlace]) -> None:
    run = life.run
    run.generation += 1
    run.shards, run.result = servers, None
    run.saved_commit, life.dirty, life.unplaced_at = 0, True, None
    life.shard_reason = "" if run.gang else "loading the weights onto the servers"
    if len(servers) < (run.spec.shards or 0):
        wanted = f"{run.spec.shards} shards were asked for"
        life.tell("notice", f"{wanted}; using {len(servers)}, one on each server that is up")
    if run.state == State.QUEUED:
        life.enter(State.RUNNING)


def began(life: Lifecycle, step: int, worker: str) -> None:
    """From the state that this worker held, or with none from the checkpoint."""
    run = life.run
    run.begun, life.dirty = run.generation, True
    if run.generation > 1:
        source = f"{worker}'s state" if worker else "the checkpoint"
        life.tell("notice", f"continuing from {source} at step {step:,}", step=step)


def hear_notices(life: Lifecycle, notices: Sequence[str]) -> None:
    """Shard 0 repeats its latest in every report."""
    for text in notices:
        if text not in life.shard_notices:
            life.tell("notice", text)
    life.shard_notices = notices or life.shard_notices


def checkpointed(
    life: Lifecycle, checkpoint: Checkpoint, commit: int, last: bool, complete: bool, stopped: bool
) -> None:
    """`stopped` says that a training loop has left early."""
    run = life.run
    if stopped:
        life.halt(Intent.STOP)
    if commit <= run.saved_commit:
        return
    run.saved, run.saved_commit = checkpoint, commit
    life.tell("checkpoint", step=checkpoint.progress.steps)
    if last:
        run.progress = checkpoint.progress
        if complete:
            life.complete()
        else:
            life.end_generation()
    elif run.failing and checkpoint.progress.steps >= run.failing_step:
        life.halt(Intent.FAIL)


def ended(life: Lifecycle, complete: bool, stopped: bool, lost: bool) -> None:
    """The shards have no more to do, and the newest checkpoint is all that there is."""
    run = life.run
    assert run.saved is not None
    reached, run.progress = run.progress.steps, run.saved.progress
    if stopped:
        life.halt(Intent.STOP)
    if complete:
        life.complete()
        return
    if lost:
        life.tell("notice", "no worker is left with the latest steps; rolling back")
        if run.intent == Intent.FAIL and not life.has_salvaged and reached > run.failing_step:
            life.tell("notice", "computing those steps again, to save them before it fails")
            run.intent, life.suspensions, life.has_salvaged = None, Suspensions(), True
        run.failing_step = reached
    life.end_generation()


def place_anew(life: Lifecycle, why: str) -> None:
    """On other servers, and with no step lost."""
    life.tell("notice", why)
    if life.run.spec.mode.workers_step:
        _drop_shards(life)
    else:
        life.halt(Intent.MOVE)


def shard_failed(life: Lifecycle, failure: Failure, now: float) -> None:
    life.shard_strikes.add(life.run.progress.frontier, now)
    if failure.fatal or life.shard_strikes.in_a_row >= MAX_SHARD_FAILURES:
        life.fail(failure)
    else:
        roll_back(life, f"{failure.node} failed while {failure.message}")


def roll_back(life: Lifecycle, cause: str) -> None:
    """The shards are gone, or the checkpoint that they need is damaged."""
    outcome = "rolling back to the last checkpoint"
    if life.run.spec.mode.workers_step:
        outcome = "the workers hold the model, and will go on with the servers that are up"
    life.tell("notice", f"{cause}; {outcome}")
    _drop_shards(life)


def _drop_shards(life: Lifecycle) -> None:
    life.unplace()
    if life.workers_go_on or not life.workers_hold_state:
        life.end_generation()
