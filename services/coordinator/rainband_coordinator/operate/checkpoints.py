"""A run's checkpoints, as people know them: by their steps."""

from contextlib import suppress
from dataclasses import dataclass

from rainband.errors import NotFoundError, RainbandError, StateError
from rainband.spec.run import split_step
from rainband.text import listed
from rainband_coordinator.decide.records import Progress, Run
from rainband_coordinator.operate.coordinator import Coordinator


@dataclass(frozen=True)
class Listed:
    name: str
    progress: Progress
    size: int
    saved_at: float
    obstacle: str
    """Why no run can continue from it, if none can."""


def checkpoints_of(coordinator: Coordinator, run: Run) -> list[Listed]:
    """Oldest first, and one for each step. Their files are yet to be verified."""
    check_has_checkpoints(run)
    files, blueprint = coordinator.folder.files(run), coordinator.blueprint(run)
    keeps_state = run.spec.checkpoint.resumable or bool(
        blueprint and blueprint.awaits_lead and run.spec.mode.workers_step
    )
    found: dict[int, Listed] = {}
    for name in files.restorable():
        with suppress(RainbandError, OSError):  # it is damaged, or has just been pruned
            checkpoint, first = files.checkpoints.describe(name)
            progress = checkpoint.at_length(run.progress.total_steps).progress
            obstacle = ""
            if progress.best_step not in (None, progress.steps):
                obstacle = f"early stopping gave it the weights of step {progress.best_step:,}"
            elif first.complete and not keeps_state:
                obstacle = "it has no optimizer state, because checkpoint.resumable is false"
            size = sum(each.size for each in files.checkpoints.manifest(name).shards)
            listed_ = Listed(name, progress, size, files.checkpoints.saved_at(name), obstacle)
            found.setdefault(progress.steps, listed_)
    return [found[step] for step in sorted(found)]


def checkpoint_at(coordinator: Coordinator, run: Run, step: int) -> Listed:
    kept = {each.progress.steps: each for each in checkpoints_of(coordinator, run)}
    if step not in kept:
        steps = listed(list(map(str, kept)), most=12)
        has = f"those that checkpoint.keep has left are at {steps}" if kept else "it has none yet"
        raise NotFoundError(f"{run.name} has no checkpoint at step {step}; {has}")
    return kept[step]


def check_has_checkpoints(run: Run) -> None:
    if run.gang:
        raise StateError(
            f"{run.name} is a torchrun script's run, so its weights are among its own files; "
            f"fetch those with: rainband export {run.id} --out DIR"
        )


def run_and_step(coordinator: Coordinator, reference: str) -> tuple[Run, int | None]:
    """Reads RUN or RUN@STEP."""
    name, step = split_step(reference)
    if step is not None and coordinator.database.runs.named(reference):
        name, step = reference, None
    return coordinator.find(name).run, step
