"""One run's files. Each is verified as it is opened, and DamagedError names it and the run."""

import asyncio
import hashlib
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from io import BufferedReader
from pathlib import Path

from google.protobuf.message import DecodeError

from rainband.errors import LimitError, NotFoundError, SpecError
from rainband.job import bundle
from rainband.v1.run_pb2 import Blueprint
from rainband_coordinator.decide.records import Run
from rainband_coordinator.store.checkpoints import Checkpoints, Opened
from rainband_coordinator.store.integrity import MISMATCH, DamagedError, Verifier, reading

FILES = {
    "bundle": "bundle.zip",
    "weights": "weights",
    "blueprint": "blueprint.pb",
    "origin": "origin.safetensors",
    "result": "result.safetensors",
}
"""By the names that nodes and `digests` have for them. Models and sweeps have the first two."""
_CHECKPOINT_FILE = re.compile(r"checkpoints/(\d+-\d+)/shard-(\d{1,9})\.safetensors")


class RunFiles:
    def __init__(self, folder: Path, run: Run, verifier: Verifier) -> None:
        self._folder, self._run, self._verifier = folder, run, verifier
        self.owner = f"run {run.name}"
        self.checkpoints = Checkpoints(folder / "checkpoints", self.owner)

    def path(self, name: str) -> Path:
        return self._folder / FILES[name]

    def blueprint(self) -> Blueprint:
        path, sha256 = self.path("blueprint"), self._run.digests.get("blueprint")
        with reading(self.owner, path):
            data = path.read_bytes()
        if sha256 and hashlib.sha256(data).hexdigest() != sha256:
            raise DamagedError(self.owner, path, MISMATCH)
        try:
            blueprint = Blueprint.FromString(data)
        except DecodeError:
            blueprint = Blueprint()
        if not (sha256 or self._is_plausible(blueprint)):
            raise DamagedError(self.owner, path, "is cut short or unreadable")
        blueprint.ClearField("has_last_word")  # 0.2.0 set it; every worker sends final changes
        return blueprint

    def restorable(self) -> list[str]:
        """The checkpoints that the run may go on from, newest first, be they whole or not."""
        if not (self._run.saved and (saved := self._run.saved.name)):
            return []
        # A newer one arrived after its generation had ended, and its points have been dropped.
        return [saved, *(name for name in self.checkpoints.names() if name < saved)]

    @asynccontextmanager
    async def open_checkpoint(self, name: str) -> AsyncIterator[Opened]:
        saved = self._run.saved
        shards = len(saved.files) if saved and saved.name == name else None
        with self.checkpoints.open(name, shards) as opened:
            for file, receipt in zip(opened.files, opened.receipts, strict=True):
                await self._verifier.verify(self.owner, file, receipt.sha256)
            yield opened

    @asynccontextmanager
    async def open(self, name: str) -> AsyncIterator[BufferedReader]:
        """By the name that nodes know it under; no other name leads anywhere."""
        path, sha256 = self._find(name)
        async with self._verifier.open(self.owner, path, sha256) as file:
            if name == "bundle" and not sha256:  # a zip has checksums of its own
                try:
                    await asyncio.to_thread(lambda: bundle.check(file.read()))
                except (SpecError, LimitError):
                    raise DamagedError(self.owner, path, "is not a whole zip") from None
            yield file

    def names(self) -> list[str]:
        """Of the files that it should have, besides its checkpoints."""
        run = self._run
        # The first release kept no digests, and a spec need not be readable.
        has_weights = "weights" in run.digests or self.path("weights").exists()
        names = ["bundle", *["weights"] * has_weights, *["blueprint", "origin"] * bool(run.origin)]
        return names + ["result"] * bool(run.result)

    def _is_plausible(self, blueprint: Blueprint) -> bool:
        """For one without a digest. Protobuf does not notice a cut between two fields."""
        has_tables = bool(self._run.origin and self._run.origin.table_bytes)
        return bool(blueprint.train_samples and (blueprint.tables or not has_tables))

    def _find(self, name: str) -> tuple[Path, str | None]:
        run = self._run
        if match := _CHECKPOINT_FILE.fullmatch(name):
            receipts, shard = self.checkpoints.manifest(match[1]).shards, int(match[2])
            if shard < len(receipts):
                return self._folder / name, receipts[shard].sha256
        elif name in self.names():
            digests = run.digests | ({"origin": run.origin.sha256} if run.origin else {})
            digests |= {"result": run.result.sha256} if run.result else {}
            return self.path(name), digests.get(name)
        raise NotFoundError(f"{run.name} has no file {name[:80]!r}")
