"""The coordinator's `--state` folder.

rainband.db            runs, events, measurements, registered models and sweeps
lock                   held by the coordinator that is using the folder
incoming/              files that are still arriving, or on their way out
runs/ID/bundle.zip     the model file and its neighbours
runs/ID/weights        the starting weights, if any were given
runs/ID/blueprint.pb   what the founder found, with origin.safetensors
runs/ID/checkpoints/
models/ID/             a registered model's bundle.zip and weights
sweeps/ID/             the same for a sweep
"""

import asyncio
import re
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from rainband.errors import NotFoundError, RainbandError
from rainband_coordinator.store.checkpoints import Checkpoints
from rainband_coordinator.store.durable import Draft

T = TypeVar("T")

_FILES = {"bundle": "bundle.zip", "weights": "weights", "origin": "origin.safetensors"}
_CHECKPOINT_FILE = re.compile(r"checkpoints/\d+-\d+/shard-\d+\.safetensors")


class StateFolder:
    def __init__(self, root: Path) -> None:
        import fcntl  # here, so that on Windows the command gets as far as saying what it needs

        self.root = root
        self.database = root / "rainband.db"
        self._incoming = root / "incoming"
        self._writer = ThreadPoolExecutor(1)
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = (root / "lock").open("a")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(self._incoming, ignore_errors=True)
            self._incoming.mkdir()
        except BlockingIOError:
            raise RainbandError(f"another coordinator is using the state in {root}") from None
        except OSError as error:
            raise RainbandError(f"cannot use {root} for the state: {error.strerror}") from None

    def draft(self) -> Draft:
        return Draft(self._incoming)

    async def in_order(self, task: Callable[..., T], *arguments: object) -> T:
        """Waits for the disk off the event loop. Tasks never overlap, even if one is cancelled."""
        return await asyncio.get_running_loop().run_in_executor(self._writer, task, *arguments)

    async def discard(self, folder: Path) -> None:
        """If we die half-way, the next start clears up what is left."""
        with suppress(FileNotFoundError):
            doomed = await self.in_order(folder.rename, self._incoming / folder.name)
            await asyncio.to_thread(shutil.rmtree, doomed)

    def model(self, model_id: str) -> Path:
        return self.root / "models" / model_id

    def sweep(self, sweep_id: str) -> Path:
        return self.root / "sweeps" / sweep_id

    def run(self, run_id: str) -> Path:
        return self.root / "runs" / run_id

    def blueprint(self, run_id: str) -> Path:
        return self.run(run_id) / "blueprint.pb"

    def checkpoints(self, run_id: str) -> Checkpoints:
        return Checkpoints(self.run(run_id) / "checkpoints")

    def file(self, run_id: str, name: str) -> Path:
        """By the name that nodes know it under; no other name leads anywhere."""
        if name not in _FILES and not _CHECKPOINT_FILE.fullmatch(name):
            raise NotFoundError(f"a run has no file {name[:80]!r}")
        return self.run(run_id) / _FILES.get(name, name)
