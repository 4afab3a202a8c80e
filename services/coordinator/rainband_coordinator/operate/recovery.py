"""Finds on the disk the checkpoint that a run goes on from."""

from contextlib import suppress

from rainband.errors import RainbandError
from rainband_coordinator.decide import generations
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.records import Checkpoint
from rainband_coordinator.store.checkpoints import Checkpoints
from rainband_coordinator.store.integrity import DamagedError
from rainband_coordinator.store.state_folder import StateFolder


def catch_up(life: Lifecycle, checkpoints: Checkpoints) -> None:
    """At the start: takes note of checkpoints that reached the disk, but not the database.

    One of a generation that the database knows to have ended was passed over on purpose, as after
    a divergence, and stays so.
    """
    run, known = life.run, life.run.generation
    for name in reversed(checkpoints.names()):
        with suppress(RainbandError, ValueError):  # a damaged one might as well not have arrived
            generation, commit = map(int, name.split("-"))
            if generation > known:  # the disk has lost writes that it had confirmed
                run.generation, run.shards, run.restore, life.dirty = generation, [], None, True
                run.saved = checkpoints.describe(name)[0] if run.origin else None
            elif life.is_current(generation) and commit > run.saved_commit:
                checkpoint, first = checkpoints.describe(name)
                generations.checkpointed(
                    life, checkpoint, commit, first.last, first.complete, first.stopped
                )


async def newest_whole(life: Lifecycle, folder: StateFolder) -> Checkpoint:
    """Removes the damaged ones on the way. The first worker's upload is the last resort."""
    files = folder.files(life.run)
    for name in files.restorable():
        try:
            async with files.open_checkpoint(name) as opened:
                return opened.checkpoint
        except DamagedError as error:
            life.tell("notice", f"{error}; going back to the checkpoint before")
            await folder.in_order(files.checkpoints.remove, name)
    async with files.open("origin"):
        return Checkpoint.of_origin(life.run.progress.total_steps)
