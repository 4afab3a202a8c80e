"""One run's checkpoints on disk.

A checkpoint's files gather in `GENERATION-COMMIT.partial/`, each with a receipt, so that a restart
of the coordinator loses none that it acknowledged. With the last, the folder gets a manifest and
its final name.
"""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import TypeVar

from rainband.disk.sealed import seal, unseal
from rainband.errors import RainbandError
from rainband_coordinator.decide.records import Checkpoint, Progress, Record
from rainband_coordinator.store.durable import Draft, link, make_folder, rename, write_small
from rainband_coordinator.store.integrity import DamagedError, reading

FORMAT_VERSION = 2
"""In 1, the kept state other than tensors was in the header."""
PARTIAL = ".partial"
_MANIFEST = "manifest.json"

R = TypeVar("R", bound=Record)


class Receipt(Record):
    size: int
    sha256: str
    # The rest is shard 0's alone.
    progress: Progress | None = None
    last: bool = False
    complete: bool = False
    stopped: bool = False


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    shards: list[Receipt]


@dataclass(frozen=True)
class Opened:
    """A checkpoint whose files stay readable, even if it is pruned meanwhile."""

    checkpoint: Checkpoint
    files: list[BufferedReader]
    receipts: list[Receipt]


class Checkpoints:
    """`add_part` waits for the disk, and two calls of it must not overlap."""

    def __init__(self, folder: Path, owner: str) -> None:
        self._folder, self._owner = folder, owner

    def add_part(
        self, generation: int, commit: int, shard: int, shards: int, draft: Draft, receipt: Receipt
    ) -> tuple[Checkpoint, Receipt] | None:
        """Gives the checkpoint and shard 0's receipt once it is whole. A repeat does no harm."""
        name = f"{generation:06}-{commit:012}"
        if not (self._folder / name).exists():
            partial = self._folder / (name + PARTIAL)
            make_folder(self._folder)
            make_folder(partial)
            draft.keep(partial / _file_name(shard))
            write_small(partial / f"receipt-{shard}.json", seal(receipt.model_dump()))
            paths = [partial / f"receipt-{index}.json" for index in range(shards)]
            if not all(path.exists() for path in paths):
                return None
            manifest = Manifest(shards=[self._read(path, Receipt) for path in paths])
            write_small(partial / _MANIFEST, seal(manifest.model_dump()))
            rename(partial, self._folder / name)
            for path in paths:
                (self._folder / name / path.name).unlink()
        return self.describe(name)

    def inherit(self, source: "Checkpoints", name: str) -> Checkpoint:
        """Takes on another run's, as one in the middle of a run whose length is not yet known."""
        first, *others = source.manifest(name).shards
        progress = (first.progress or Progress()).model_copy(update={"total_steps": 0})
        first = Receipt(size=first.size, sha256=first.sha256, progress=progress)
        make_folder(self._folder)
        make_folder(folder := self._folder / name)
        for file in map(_file_name, range(1 + len(others))):
            link(source._folder / name / file, folder / file)
        write_small(folder / _MANIFEST, seal(Manifest(shards=[first, *others]).model_dump()))
        return self.describe(name)[0]

    def saved_at(self, name: str) -> float:
        return (self._folder / name / _file_name(0)).stat().st_mtime

    def describe(self, name: str) -> tuple[Checkpoint, Receipt]:
        manifest = self.manifest(name)
        return _describe(name, manifest), manifest.shards[0]

    def names(self) -> list[str]:
        """Of the whole ones, newest first."""
        return sorted((path.name for path in self._folder.glob("*-*[0-9]")), reverse=True)

    @contextmanager
    def open(self, name: str, shards: int | None = None) -> Iterator[Opened]:
        """Its files are yet to be verified. `shards` is how many it has, if that is known."""
        manifest, folder = self.manifest(name), self._folder / name
        listed, present = len(manifest.shards), len(list(folder.glob("shard-*.safetensors")))
        # The first release's manifests have no checksum to show it.
        if listed < (written := max(present, shards or 0)):
            fault = f"lists {listed} of the checkpoint's {written} files"
            raise DamagedError(self._owner, folder / _MANIFEST, fault)
        with ExitStack() as stack:
            files = []
            for path in (folder / _file_name(shard) for shard in range(listed)):
                with reading(self._owner, path):
                    files.append(stack.enter_context(path.open("rb")))
            yield Opened(_describe(name, manifest), files, manifest.shards)

    def manifest(self, name: str) -> Manifest:
        """Raises DamagedError, or RainbandError for a newer format."""
        path = self._folder / name / _MANIFEST
        manifest = self._read(path, Manifest)
        if not (manifest.shards and manifest.shards[0].progress):
            raise DamagedError(self._owner, path, "lacks shard 0")
        return manifest

    def remove(self, name: str) -> None:
        shutil.rmtree(self._folder / name, ignore_errors=True)

    def prune(self, keep: int) -> None:
        """Keeps the newest of each of the last so many steps: a run's end may be saved twice.

        It also removes what is left of older ones that never became whole.
        """
        names, steps = self.names(), set[object]()
        for name in names:
            step = self._step_of(name)
            if len(steps) >= keep or (step in steps and name not in names[:2]):
                self.remove(name)
            steps.add(step)
        for path in self._folder.glob(f"*{PARTIAL}"):
            if names and path.name < names[0]:
                self.remove(path.name)

    def _step_of(self, name: str) -> object:
        try:
            return self.describe(name)[0].progress.steps
        except RainbandError:
            return name

    def _read(self, path: Path, kind: type[R]) -> R:
        with reading(self._owner, path):
            data = path.read_bytes()
        try:
            fields = unseal(data)
            if (version := fields.get("format_version", 0)) > FORMAT_VERSION:
                raise RainbandError(
                    f"{path} has format version {version}, and this release of "
                    f"Rainband reads up to {FORMAT_VERSION}; upgrade Rainband"
                )
            return kind.model_validate(fields)
        except (TypeError, ValueError):
            raise DamagedError(self._owner, path, "is not what was written") from None


def _file_name(shard: int) -> str:
    return f"shard-{shard}.safetensors"


def _describe(name: str, manifest: Manifest) -> Checkpoint:
    files = [f"checkpoints/{name}/{_file_name(shard)}" for shard in range(len(manifest.shards))]
    return Checkpoint(name=name, files=files, progress=manifest.shards[0].progress or Progress())
