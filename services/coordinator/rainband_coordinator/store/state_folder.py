"""The coordinator's `--state` folder.

rainband.db            runs, events, measurements, registered models, sweeps, users and machines
tls/                   the CA that `rainband up --listen` made
secrets/ID             the values of a run's secrets, encrypted
mirror.json            what a mirror has been sent
lock                   held by the coordinator that is using the folder
reserve                room for the database, for when the disk is full
incoming/              files that are still arriving, or on their way out
runs/ID/bundle.zip     the model file and its neighbours
runs/ID/weights        the starting weights, if any were given
runs/ID/blueprint.pb   what the first worker found, with origin.safetensors
runs/ID/checkpoints/   with result.safetensors beside it, if the code changed the model at its end
runs/ID/files/         what the run has sent back
models/ID/             a registered model's bundle.zip and weights
sweeps/ID/             the same for a sweep
"""

import asyncio
import shutil
import uuid
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from rainband.disk.locks import lock_state
from rainband.disk.writing import sync_folder
from rainband.errors import RainbandError
from rainband.hosting.restoring import DATABASE as DATABASE
from rainband.job.returned import FOLDER
from rainband_coordinator.decide.records import Run
from rainband_coordinator.store.database.connection import Database
from rainband_coordinator.store.durable import Draft, mark, rename
from rainband_coordinator.store.integrity import Verifier
from rainband_coordinator.store.reserve import Reserve
from rainband_coordinator.store.returned import Returned
from rainband_coordinator.store.run_files import FILES, RunFiles

T = TypeVar("T")

FOLDERS = ("runs", "models", "sweeps")
"""Each holds a folder for each of the database's rows of that kind."""
_DELETED = "deleted"
_LISTINGS_KEPT = 64


class StateFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.database = root / DATABASE
        self.reserve, self.verifier = Reserve(root / "reserve"), Verifier()
        self.secrets, self._incoming = root / "secrets", root / "incoming"
        self._writer = ThreadPoolExecutor(1)
        self.returned = lru_cache(_LISTINGS_KEPT)(self._returned)
        """By a run's id and name. Only for the use of a task that runs `in_order`."""
        try:
            self._lock = lock_state(root)
            shutil.rmtree(self._incoming, ignore_errors=True)
            with self.reserve.released():
                self._incoming.mkdir()
            sync_folder(root.parent)
        except BlockingIOError:
            raise RainbandError(f"another coordinator is using the state in {root}") from None
        except OSError as error:
            raise RainbandError(f"cannot use {root} for the state: {error.strerror}") from None

    def open_database(self) -> Database:
        """Refuses one that has lost what the folders beside it belong to."""
        # Before SQLite sees it, which would make a new one and drop the old one's log.
        if not (self.database.exists() and self.database.stat().st_size):
            self._refuse_if_there_are(*(f"{name}/*/" for name in FOLDERS))
        with self.reserve.released():
            database = Database(self.database)
        if database.is_blank:  # a folder without an origin may be of a submission that broke off
            self._refuse_if_there_are(f"runs/*/{FILES['origin']}")
        self._finish_deletions(database)
        return database

    def scratch(self) -> Path:
        """A name for a folder that the next start clears up, if no one else has."""
        return self._incoming / uuid.uuid4().hex

    def draft(self, check: Callable[[int, int], None]) -> Draft:
        return Draft(self._incoming, check)

    async def in_order(self, task: Callable[..., T], *arguments: object) -> T:
        """Waits for the disk off the event loop. Tasks never overlap, even if one is cancelled.

        Whatever removes or replaces a stored file is such a task, which a backup relies on.
        """
        return await asyncio.get_running_loop().run_in_executor(self._writer, task, *arguments)

    @asynccontextmanager
    async def deleting(self, folder: Path) -> AsyncIterator[None]:
        """The block is to remove the folder's owner from the database, and then the folder goes.

        If we die in between, the mark tells the next start that the owner was not merely lost.
        """
        with suppress(OSError):  # a full disk must not stop a deletion
            mark(folder / _DELETED)
        try:
            yield
        except BaseException:
            (folder / _DELETED).unlink(missing_ok=True)
            raise
        await self.discard(folder)

    async def discard(self, folder: Path) -> None:
        """If we die half-way, the next start clears up what is left."""
        try:
            await self.in_order(rename, folder, scratch := self.scratch())
        except OSError:  # on a full disk, even a new name may need room
            await self.in_order(shutil.rmtree, folder, True)
        else:
            await asyncio.to_thread(shutil.rmtree, scratch)
        self.reserve.fill()

    def model(self, model_id: str) -> Path:
        return self.root / "models" / model_id

    def sweep(self, sweep_id: str) -> Path:
        return self.root / "sweeps" / sweep_id

    def run(self, run_id: str) -> Path:
        return self.root / "runs" / run_id

    def files(self, run: Run) -> RunFiles:
        return RunFiles(self.run(run.id), run, self.verifier)

    def _returned(self, run_id: str, name: str) -> Returned:
        return Returned(self.run(run_id) / FOLDER, f"run {name}")

    def _finish_deletions(self, database: Database) -> None:
        if marks := [path for name in FOLDERS for path in self.root.glob(f"{name}/*/{_DELETED}")]:
            ids = {owner.id for owner in database.owners()}
            for path in marks:
                with suppress(OSError):
                    if path.parent.name in ids:
                        path.unlink()
                    else:
                        shutil.rmtree(path.parent.rename(self.scratch()))

    def _refuse_if_there_are(self, *patterns: str) -> None:
        if found := next((path for each in patterns for path in self.root.glob(each)), None):
            raise RainbandError(
                f"{self.database} is missing or empty, but there is {found}; put the database "
                "back with its -wal file, give --state a copy that `rainband backup` made, or "
                "give it a new folder to start an empty cluster"
            )
