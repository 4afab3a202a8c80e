"""A copy of the whole state that another coordinator can start from, as a stream of files."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path

from rainband.errors import RainbandError
from rainband.hosting.restoring import CA_KEY
from rainband.job.returned import FOLDER
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.records import Model, Run
from rainband_coordinator.decide.succession import start_from_copy
from rainband_coordinator.decide.trials import Sweep
from rainband_coordinator.operate.coordinator import Coordinator
from rainband_coordinator.operate.export import read_whole
from rainband_coordinator.store.database.connection import Database
from rainband_coordinator.store.integrity import Verifier
from rainband_coordinator.store.returned import Returned
from rainband_coordinator.store.run_files import FILES, RunFiles
from rainband_coordinator.store.snapshot import snapshot
from rainband_coordinator.store.state_folder import DATABASE, StateFolder


@dataclass(frozen=True)
class Piece:
    """One of: the start of a file, more of it, or word of a file that is damaged."""

    path: str = ""
    data: bytes = b""
    damage: str = ""


@asynccontextmanager
async def backing_up(
    coordinator: Coordinator, seals_keys: bool
) -> AsyncIterator[AsyncIterator[Piece]]:
    """Damaged files are copied as they are, since one must not cost everything else its copy."""
    folder, token = coordinator.folder, coordinator.token if seals_keys else None
    async with snapshot(folder, token) as taken, aclosing(_pieces(folder, taken.root)) as pieces:
        coordinator.database.erase()
        yield pieces


async def _pieces(folder: StateFolder, root: Path) -> AsyncGenerator[Piece, None]:
    def as_stored(error: RainbandError) -> str:
        return str(error).replace(str(root), str(folder.root))

    try:
        owners = await asyncio.to_thread(prepare_copy, root / DATABASE)
    except RainbandError as error:
        raise RainbandError(as_stored(error)) from None
    for owner in owners:
        noun = type(owner).__name__.lower()
        own = root / f"{noun}s" / owner.id
        if isinstance(owner, Run):
            faults = await _faults_of_run(RunFiles(own, owner, folder.verifier))
            faults += await _faults_of_returned(own, owner, folder.verifier)
        else:
            faults = await _faults_of(f"{noun} {owner.name}", own, owner.digests, folder.verifier)
        for fault in faults:
            yield Piece(damage=as_stored(fault))
        for path in sorted(own.rglob("*")):
            if path.is_file():
                async for piece in _file(root, path):
                    yield piece
    # The database is last, so that a copy that was cut short has none, and is refused.
    for path in [*sorted((root / CA_KEY).parent.glob("*")), root / DATABASE]:
        async for piece in _file(root, path):
            yield piece


def prepare_copy(path: Path, keeps_workers: bool = False) -> list[Run | Model | Sweep]:
    """Makes a copy of the database fit to start from, and gives all that it holds."""
    with closing(Database(path)) as database, database.transaction():
        for life in map(Lifecycle, database.runs.active()):
            start_from_copy(life, keeps_workers)
            database.runs.save(life.run)
            database.sweeps.note(life.run)
            database.history.add_events(life.events)
        return database.owners()


async def _faults_of_run(files: RunFiles) -> list[RainbandError]:
    faults = []
    checks = [*map(files.open, files.names()), *map(files.open_checkpoint, files.restorable())]
    for check in checks:
        try:
            async with check:
                pass
        except RainbandError as error:
            faults.append(error)
    return faults


async def _faults_of_returned(own: Path, run: Run, verifier: Verifier) -> list[RainbandError]:
    stored = await asyncio.to_thread(Returned, own / FOLDER, f"run {run.name}")
    faults: list[RainbandError] = list(stored.damage.values())
    for name, file in stored.listing.items():
        try:
            with stored.open(name)[1] as reader:
                await verifier.verify(stored.owner_of(name), reader, file.sha256)
        except RainbandError as error:
            faults.append(error)
    return faults


async def _faults_of(
    owner: str, own: Path, digests: dict[str, str], verifier: Verifier
) -> list[RainbandError]:
    faults = []
    for name in sorted({"bundle", *digests}):
        try:
            await verifier.check(owner, own / FILES[name], digests.get(name))
        except RainbandError as error:
            faults.append(error)
    return faults


async def _file(root: Path, path: Path) -> AsyncIterator[Piece]:
    yield Piece(path=path.relative_to(root).as_posix())
    with path.open("rb") as file:
        async for chunk in read_whole(file):
            yield Piece(data=chunk)
