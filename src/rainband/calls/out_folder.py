"""The folder that a run leaves behind: its results, its files, and a way to resume."""

import contextlib
import json
import os
import re
import shutil
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import safe_open

from rainband.calls.out_files import OutFiles
from rainband.disk.locks import Lock
from rainband.disk.sealed import seal, unseal
from rainband.disk.writing import sync_folder, write_atomically, writing
from rainband.errors import SpecError
from rainband.records import Point, RunInfo
from rainband.stores import check_local, has_any, url_in

if TYPE_CHECKING:
    import torch

MODEL = "model.safetensors"
SUMMARY = "summary.json"
METRICS = "metrics.jsonl"
RUNS = Path("runs")
"""Where a folder is made for a run that was given none."""
_RESULTS = (SUMMARY, METRICS, MODEL)


@dataclass(frozen=True)
class Bookmark:
    """Where a run that can go on is, and what it was started with."""

    run_id: str
    address: str | None
    """None for the embedded cluster."""
    spec: Mapping[str, Any]
    """As the command gave it, with the keys that nobody set."""
    bundle_digest: str
    settled: Mapping[str, Any] | None = None
    """The spec as the run has it, with what its code set, once that is known."""
    is_complete: bool = False


class OutFolder:
    def __init__(self, path: Path) -> None:
        check_local(path)
        self.path = path
        self._hidden = path / ".rainband"
        self._bookmark = self._hidden / "run.json"
        self._completed = self._hidden / "completed.json"
        """The bookmark of a run that only a greater length can continue."""
        self.files = OutFiles(path, self._hidden / "files.json")
        self.cluster_state = self._hidden / "cluster"

    def holds_run(self) -> bool:
        return self.has_bookmark() or has_any(self.path, _RESULTS)

    def is_resumable(self) -> bool:
        """Whether its run is unfinished."""
        return self._bookmark.exists()

    def has_bookmark(self) -> bool:
        return self._bookmark.exists() or self._completed.exists()

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Keeps other launchers out. A folder made here is removed again if it stays empty."""
        made = not os.path.lexists(self.path)
        with writing(self.path, SpecError):
            self.path.mkdir(parents=True, exist_ok=True)
        sync_folder(self.path.parent)
        with _locked(self.path):
            if not os.access(self.path, os.R_OK | os.W_OK):
                raise SpecError(f"cannot write {self.path}: Permission denied")
            try:
                yield
            finally:
                if made:
                    with contextlib.suppress(OSError):
                        self.path.rmdir()

    def check_free(self) -> None:
        if self.holds_run():
            raise SpecError(
                f"{self.path} already holds a run; continue it with --resume, replace it with "
                "--overwrite, or choose another --out"
            )

    def read_bookmark(self) -> Bookmark:
        for path in (self._bookmark, self._completed):
            try:
                return Bookmark(**unseal(path.read_bytes()))
            except FileNotFoundError:
                pass
            except (OSError, ValueError, TypeError) as error:
                raise SpecError(f"cannot resume: {path} is unreadable ({error})") from None
        state = is_torchrun = None
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            summary = json.loads((self.path / SUMMARY).read_bytes())
            state = summary["state"]
            is_torchrun = summary["spec"]["torchrun"]
        if state == "completed" and is_torchrun:
            raise SpecError(
                f"the run in {self.path} is already complete; to train further, start a new one "
                f"whose script reads its snapshot from {self.files.path}"
            )
        if state == "completed":
            raise SpecError(
                f"the run in {self.path} is already complete, and has kept no optimizer state; to "
                f"train further, start a new one with --weights {self.path / MODEL}"
            )
        raise SpecError(f"there is nothing to resume in {self.path}; leave out --resume to start")

    def write_bookmark(self, bookmark: Bookmark) -> None:
        paths = self._bookmark, self._completed
        new, old = reversed(paths) if bookmark.is_complete else paths
        write_atomically(new, [seal(asdict(bookmark))])
        with writing(old):
            old.unlink(missing_ok=True)

    def trim(self) -> None:
        """Removes what a completed run's cluster can do without when it is started again."""
        shutil.rmtree(self.cluster_state / "logs", ignore_errors=True)
        with contextlib.suppress(OSError):
            (self.cluster_state / "reserve").unlink()
        for database in self.cluster_state.glob("*.db"):
            with (
                contextlib.suppress(sqlite3.Error),
                contextlib.closing(sqlite3.connect(database)) as db,
            ):
                db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def forget(self) -> None:
        """Removes what resuming needs."""
        for path in (self._completed, self._bookmark):  # first, so that half a state never resumes
            with writing(path):
                path.unlink(missing_ok=True)
        sync_folder(self._hidden)
        shutil.rmtree(self.cluster_state, ignore_errors=True)
        with contextlib.suppress(OSError):
            self._hidden.rmdir()

    def clear_results(self) -> None:
        """Not `files/`, which the new run may start from. Its own will replace them."""
        for name in _RESULTS:
            with writing(self.path / name):
                (self.path / name).unlink(missing_ok=True)

    def write_metrics(self, points: Iterable[Point]) -> None:
        write_atomically(self.path / METRICS, (strict_json(asdict(point)) for point in points))

    def write_summary(self, run: RunInfo) -> None:
        summary = {
            "id": run.id,
            "name": run.name,
            "state": run.state if run.state in ("completed", "failed") else "stopped",
            "steps": run.steps,
            "samples": run.samples,
            "skipped": run.skipped,
            "seconds": run.seconds,
            "samples_per_second": run.samples_per_second,
            "eval": run.eval,
            "spec": run.spec,
        }
        if run.eval_step is not None:
            summary["eval_step"] = run.eval_step
        if run.is_torchrun:
            summary |= {"starts": run.starts, "loss": run.loss}
        if run.benched:
            summary["benched"] = [asdict(failure) for failure in run.benched]
        if run.best_step is not None:
            summary["best_step"] = run.best_step
        if run.stats:
            summary["stats"] = asdict(run.stats)
        if run.failure:
            summary["failure"] = asdict(run.failure)
        write_atomically(self.path / SUMMARY, [strict_json(summary, indent=2)])


def holds_run(place: str | os.PathLike[str]) -> bool:
    return has_any(place, _RESULTS) if url_in(place) else OutFolder(Path(place)).holds_run()


def default_folder(parent: Path, name: str, resume: bool = False, reuse: bool = False) -> Path:
    """The first free one of NAME, NAME-2, NAME-3...; to resume, the last unfinished one, if any."""
    stem = re.sub(r"[^\w.-]+", "-", name).strip(".-") or "run"
    folders = [parent / stem]
    while not reuse and os.path.lexists(folders[-1]):
        folders.append(parent / f"{stem}-{len(folders) + 1}")
    if not resume:
        return folders[-1]
    resumable = [folder for folder in folders if OutFolder(folder).is_resumable()]
    return (resumable or folders[:-1] or folders)[-1]


def _locked(path: Path) -> contextlib.AbstractContextManager[None]:
    try:
        return Lock(path)
    except BlockingIOError:
        raise SpecError(f"{path} is in use by a run that is still going") from None
    except (ImportError, OSError):
        # Windows and NFS cannot lock a folder; the coordinator still locks its own state.
        return contextlib.nullcontext()


def strict_json(value: object, indent: int | None = None) -> bytes:
    """A line that any parser reads: NaN and the infinities are null, and all else is ASCII."""
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(finite, indent=indent).encode() + b"\n"


def read_state_dict(path: Path) -> "dict[str, torch.Tensor]":
    """Tied tensors, which the file stores once, come back under each of their names."""
    with safe_open(path, framework="pt") as file:  # this is what imports torch
        # Copied, since the tensors would otherwise map a file that may be about to go.
        state = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        metadata = file.metadata() or {}
    aliases = {alias: key for alias, key in metadata.items() if alias != "format" and key in state}
    return {alias: state[key] for alias, key in aliases.items()} | state
