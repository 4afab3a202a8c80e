"""One run's checkpoints on disk.

A checkpoint's files gather in `GENERATION-COMMIT.partial/`, each with a receipt, so that a restart
of the coordinator loses none that it acknowledged. With the last, the folder gets a manifest and
its final name.
"""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path

from rainband.errors import RainbandError
from rainband_coordinator.decide.records import Checkpoint, Progress, Record
from rainband_coordinator.store.durable import Draft, rename, write_small

FORMAT_VERSION = 1
_PARTIAL = ".partial"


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


class DamagedError(RainbandError):
    """A checkpoint is not what was written."""


@dataclass(frozen=True)
class Opened:
    """A checkpoint whose files stay readable, even if it is pruned meanwhile."""

    checkpoint: Checkpoint
    files: list[BufferedReader]
    receipts: list[Receipt]

    def verify(self) -> None:
        """Reads every byte."""
        for file, receipt in zip(self.files, self.receipts, strict=True):
            if hashlib.file_digest(file, "sha256").hexdigest() != receipt.sha256:
                raise DamagedError(f"{file.name} does not match its checksum")


class Checkpoints:
    """`add_part` waits for the disk, and two calls of it must not overlap."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def add_part(
        self, generation: int, commit: int, shard: int, shards: int, draft: Draft, receipt: Receipt
    ) -> tuple[Checkpoint, Receipt] | None:
        """Gives the checkpoint and shard 0's receipt once it is whole. A repeat does no harm."""
        name = f"{generation:06}-{commit:012}"
        if not (self._folder / name).exists():
            partial = self._folder / (name + _PARTIAL)
            partial.mkdir(parents=True, exist_ok=True)
            draft.keep(partial / _file_name(shard))
            write_small(partial / f"receipt-{shard}.json", receipt.model_dump_json().encode())
            paths = [partial / f"receipt-{index}.json" for index in range(shards)]
            if not all(path.exists() for path in paths):
                return None
            manifest = Manifest(shards=[Receipt.model_validate_json(p.read_bytes()) for p in paths])
            write_small(partial / "manifest.json", manifest.model_dump_json(indent=2).encode())
            rename(partial, self._folder / name)
            for path in paths:
                (self._folder / name / path.name).unlink()
        manifest = self._manifest(name)
        return _describe(name, manifest), manifest.shards[0]

    def names(self) -> list[str]:
        """Of the whole ones, newest first."""
        return sorted((path.name for path in self._folder.glob("*-*[0-9]")), reverse=True)

    @contextmanager
    def open(self, name: str) -> Iterator[Opened]:
        """Raises DamagedError, or RainbandError for a newer format."""
        manifest = self._manifest(name)
        paths = [self._folder / name / _file_name(shard) for shard in range(len(manifest.shards))]
        if missing := [path for path in paths if not path.is_file()]:
            raise DamagedError(f"{missing[0]} is missing")
        with ExitStack() as stack:
            files = [stack.enter_context(path.open("rb")) for path in paths]
            yield Opened(_describe(name, manifest), files, manifest.shards)

    def remove(self, name: str) -> None:
        shutil.rmtree(self._folder / name, ignore_errors=True)

    def prune(self, keep: int) -> None:
        """Also removes what is left of older ones that never became whole."""
        names = self.names()
        leftovers = [path.name for path in self._folder.glob(f"*{_PARTIAL}")]
        for name in names[keep:] + [name for name in leftovers if names and name < names[0]]:
            self.remove(name)

    def _manifest(self, name: str) -> Manifest:
        path = self._folder / name / "manifest.json"
        try:
            fields = json.loads(path.read_bytes())
            if fields["format_version"] > FORMAT_VERSION:
                raise RainbandError(
                    f"{path} has format version {fields['format_version']}, and this release of "
                    f"Rainband reads up to {FORMAT_VERSION}; upgrade Rainband"
                )
            manifest = Manifest.model_validate(fields)
            if manifest.shards[0].progress is not None:
                return manifest
        except (FileNotFoundError, LookupError, TypeError, ValueError):
            pass
        raise DamagedError(f"{path} is missing or unreadable")


def _file_name(shard: int) -> str:
    return f"shard-{shard}.safetensors"


def _describe(name: str, manifest: Manifest) -> Checkpoint:
    files = [f"checkpoints/{name}/{_file_name(shard)}" for shard in range(len(manifest.shards))]
    return Checkpoint(name=name, files=files, progress=manifest.shards[0].progress or Progress())
