"""What people can ask of a run, and in which of its states."""

from rainband.errors import SpecError, StateError
from rainband.text import counted
from rainband_coordinator.decide.extension import Extension
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.records import ACTIVE, Intent, Run, State


def pause(life: Lifecycle) -> None:
    _require(life, "pause", *ACTIVE)
    if life.run.intent == Intent.STOP or life.run.awaits_evaluation:
        raise StateError(f"cannot pause {life.run.name}: it is being stopped")
    life.halt(Intent.PAUSE)


def stop(life: Lifecycle) -> None:
    """A trial that `awaits_evaluation` has been stopped once, and now waits no longer."""
    _require(life, "stop", *ACTIVE, State.PAUSED)
    life.halt(Intent.STOP)


def resume(life: Lifecycle) -> None:
    run = life.run
    if run.intent == Intent.PAUSE:  # its shards are saving already, and will be placed anew
        run.intent, life.dirty = Intent.MOVE, True
    elif run.state == State.COMPLETED and run.is_extendable:
        raise StateError(
            f"cannot resume {run.name}: it is completed; give it a larger epochs or max_steps"
        )
    else:
        _require(life, "resume", State.PAUSED, State.FAILED)
        run.awaits_evaluation = _was_stopped_by_its_loop(run)
        life.requeue()


def extend(life: Lifecycle, extension: Extension) -> None:
    """Resumes the run with another length."""
    run = life.run
    life.respecify(extension.spec_json)
    run.progress = run.progress.model_copy(update={"total_steps": extension.total_steps})
    life.requeue()
    for notice in extension.notices:
        life.tell("notice", notice)


def scale(life: Lifecycle, workers: int) -> None:
    run, spec = life.run, life.run.spec
    refusal = f"cannot scale {run.name} to {counted(workers, 'worker')}"
    if run.gang:
        raise SpecError(f"{refusal}: a torchrun script keeps its size; submit it again")
    may_go_on = run.state == State.FAILED or (run.state == State.COMPLETED and run.is_extendable)
    if not (may_go_on and workers > spec.workers):
        _require(life, "scale", *ACTIVE, State.PAUSED)
    if workers < spec.min_workers:
        raise SpecError(f"{refusal}: its min_workers is {spec.min_workers}; pause it instead")
    if workers > spec.workers:
        refusal += f": its workers is {spec.workers}"
        if run.origin is None:  # so its batches_per_step may still follow its workers
            raise SpecError(f"{refusal}, and it has not begun; submit it again with more")
        if run.state in ACTIVE:  # its servers have room for the pushes of no more
            raise SpecError(f"{refusal}; pause it first")
        keys = {"workers": workers, "batches_per_step": spec.step_batches}
        life.respecify(spec.replace(keys).to_json())
    run.worker_limit = workers
    life.tell("notice", f"scaled to at most {counted(workers, 'worker')}")


def _was_stopped_by_its_loop(run: Run) -> bool:
    """And failed after that. No checkpoint records such a stop, so the shards are told again."""
    progress = run.progress
    is_short = progress.steps < progress.total_steps
    return bool(run.failure and run.failure.after_training) and is_short


def _require(life: Lifecycle, verb: str, *states: State) -> None:
    if life.run.state not in states:
        raise StateError(f"cannot {verb} {life.run.name}: it is {life.run.state}")
