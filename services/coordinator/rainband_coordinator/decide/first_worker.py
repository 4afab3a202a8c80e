"""The first worker builds the model and describes the run. Until then, nothing can be placed."""

from rainband_coordinator.decide import seating
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.records import Checkpoint, Origin, Progress


def choose(life: Lifecycle) -> None:
    run = life.run
    if run.origin or run.first_seat in run.seats:
        return
    for number, seat in run.seats.items():
        if not seat.held:
            run.first_seat, life.dirty = number, True
            return


def accept(life: Lifecycle, origin: Origin, total_steps: int, spec_json: str) -> None:
    """Its upload has been stored. `spec_json` has the defaults filled in."""
    run = life.run
    life.respecify(spec_json)
    run.origin = origin
    run.progress = Progress(total_steps=total_steps)
    run.restore = run.saved = Checkpoint.of_origin(total_steps)
    if run.heritage:
        run.restore = run.saved = inherited = run.heritage.checkpoint.at_length(total_steps)
        run.progress = inherited.progress
        # Positions and checkpoints are ordered by their generation.
        run.generation = max(run.generation, int(inherited.name.partition("-")[0]))
    life.dirty = True
    if not run.data_groups:
        for seat in run.seats:
            seating.approve(life, seat)


def begin_again(life: Lifecycle) -> None:
    """From nothing, with another first worker. It must have no checkpoint."""
    run = life.run
    if run.origin:
        life.tell("notice", "beginning again, with the data that most workers see")
    life.unplace()
    run.origin, run.saved, run.away = None, None, {}
    run.progress, run.stats, run.failing_step, run.last_old_seat = Progress(), {}, 0, 0
    if run.intent:
        life.end_generation()
