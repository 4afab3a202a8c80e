"""`continue_from`: what a new run takes from the checkpoint of another, which may then go."""

import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from rainband.errors import NotFoundError, StateError
from rainband.job.returned import FOLDER
from rainband.rpc import decode
from rainband.spec import RunSpec
from rainband.spec.messages import refuse
from rainband_coordinator.decide.heritage import heritage_of, other_way
from rainband_coordinator.decide.records import Heritage, Run
from rainband_coordinator.operate.checkpoints import checkpoint_at, run_and_step
from rainband_coordinator.operate.coordinator import Coordinator
from rainband_coordinator.operate.export import bring_up_to_date, exporting
from rainband_coordinator.store.checkpoints import Checkpoints
from rainband_coordinator.store.durable import Draft, link, rename


@dataclass(frozen=True)
class Bequest:
    source: Run
    heritage: Heritage
    folder: Path
    """Holds what is to be in the new run's own."""

    @property
    def step(self) -> int:
        return self.heritage.checkpoint.progress.steps

    def applied_to(self, spec: RunSpec) -> RunSpec:
        """A step keeps its size unless the spec says otherwise, so `workers` are only machines."""
        keys = {"continue_from": f"{self.source.name}@{self.step}", "weights": None}
        size = spec.batches_per_step or self.source.spec.step_batches
        return spec.replace(keys | {"batches_per_step": size})

    def move_to(self, folder: Path) -> None:
        for path in list(self.folder.iterdir()):
            rename(path, folder / path.name)


@asynccontextmanager
async def inheriting(
    coordinator: Coordinator, spec: RunSpec, weights: Draft
) -> AsyncIterator[Bequest]:
    """`weights` gets the whole model of that step, since no checkpoint has frozen tensors."""
    scratch = coordinator.folder.scratch()
    scratch.mkdir()
    try:
        try:
            bequest = await _gather(coordinator, spec.continue_from or "", weights, scratch)
        except (NotFoundError, StateError) as error:
            sentence = f"cannot continue from {spec.continue_from}: {error}"
            raise refuse([("continue_from", sentence)]) from None
        yield bequest
    finally:
        await coordinator.folder.discard(scratch)


async def _gather(
    coordinator: Coordinator, reference: str, weights: Draft, scratch: Path
) -> Bequest:
    run, step = run_and_step(coordinator, reference)
    if step is None:
        await bring_up_to_date(coordinator, coordinator.find(run.id))
        newest = run.sound or run.saved
        step = newest.progress.steps if newest else 0
    chosen, folder = checkpoint_at(coordinator, run, step), coordinator.folder
    if chosen.obstacle:
        raise StateError(f"{chosen.obstacle}; choose an earlier one, or {other_way(reference)}")
    files, blueprint = folder.files(run), coordinator.blueprint(run)
    assert blueprint is not None
    own = Checkpoints(scratch / "checkpoints", files.owner)
    checkpoint = await folder.in_order(own.inherit, files.checkpoints, chosen.name)
    await folder.in_order(_link_all, folder.run(run.id) / FOLDER, scratch / FOLDER)
    async with exporting(coordinator, run.id, step) as (_, chunks):
        async for chunk in chunks:
            await weights.write(chunk)
    return Bequest(run, heritage_of(checkpoint, run.spec, decode.blueprint(blueprint)), scratch)


def _link_all(source: Path, target: Path) -> None:
    """The code may read what it wrote to `run.files` before, such as its best weights."""
    if source.exists():
        shutil.copytree(source, target, copy_function=lambda old, new: link(Path(old), Path(new)))
