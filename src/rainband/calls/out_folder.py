"""The folder that a run leaves behind: its model, summary and metrics, and a way to resume."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import safe_open

from rainband.errors import RainbandError, SpecError
from rainband.job.sealed import seal, unseal
from rainband.records import Point, RunInfo

if TYPE_CHECKING:
    import torch

MODEL = "model.safetensors"
SUMMARY = "summary.json"
METRICS = "metrics.jsonl"
_RESULTS = (SUMMARY, METRICS, MODEL)


@dataclass(frozen=True)
class Bookmark:
    """Where an unfinished run is, and what it was started with."""

    run_id: str
    address: str | None
    """None for the embedded cluster."""
    spec: Mapping[str, Any]
    bundle_digest: str


class OutFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._hidden = path / ".rainband"
        self._bookmark = self._hidden / "run.json"
        self.cluster_state = self._hidden / "cluster"

    def holds_run(self) -> bool:
        return self.is_resumable() or any((self.path / name).exists() for name in _RESULTS)

    def is_resumable(self) -> bool:
        return self._bookmark.exists()

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Keeps other launchers out. A folder made here is removed again if it stays empty."""
        made = not os.path.lexists(self.path)
        with _writing(self.path, SpecError):
            self.path.mkdir(parents=True, exist_ok=True)
        with _locked(self.path):
            if not os.access(self.path, os.W_OK):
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
        try:
            return Bookmark(**unseal(self._bookmark.read_bytes()))
        except FileNotFoundError:
            pass
        except (OSError, ValueError, TypeError) as error:
            raise SpecError(f"cannot resume: {self._bookmark} is unreadable ({error})") from None
        state = None
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            state = json.loads((self.path / SUMMARY).read_bytes())["state"]
        if state == "completed":
            raise SpecError(
                f"the run in {self.path} is already complete; to train further, start a new one "
                f"with --weights {self.path / MODEL}"
            )
        raise SpecError(f"there is nothing to resume in {self.path}; leave out --resume to start")

    def write_bookmark(self, bookmark: Bookmark) -> None:
        write_atomically(self._bookmark, [seal(asdict(bookmark))])

    def forget(self) -> None:
        """Removes what resuming needs."""
        with _writing(self._bookmark):
            self._bookmark.unlink(missing_ok=True)  # first, so that half a state is never resumed
        shutil.rmtree(self._hidden, ignore_errors=True)

    def clear_results(self) -> None:
        for name in _RESULTS:
            with _writing(self.path / name):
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
        if run.benched:
            summary["benched"] = [asdict(failure) for failure in run.benched]
        if run.best_step is not None:
            summary["best_step"] = run.best_step
        if run.stats:
            summary["stats"] = asdict(run.stats)
        if run.failure:
            summary["failure"] = asdict(run.failure)
        write_atomically(self.path / SUMMARY, [strict_json(summary, indent=2)])


def default_folder(parent: Path, name: str, resume: bool = False, reuse: bool = False) -> Path:
    """The first free one of NAME, NAME-2, NAME-3...; to resume, the last that can be resumed."""
    stem = re.sub(r"[^\w.-]+", "-", name).strip(".-") or "run"
    folders = [parent / stem]
    while not reuse and os.path.lexists(folders[-1]):
        folders.append(parent / f"{stem}-{len(folders) + 1}")
    if not resume:
        return folders[-1]
    resumable = [folder for folder in folders if OutFolder(folder).is_resumable()]
    return (resumable or folders[:-1] or folders)[-1]


def write_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    """A reader finds the old file or the whole new one, even after a crash."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _locked(path: Path) -> contextlib.ExitStack:
    """Windows and NFS cannot lock a folder; the coordinator still locks its own state."""
    with contextlib.ExitStack() as stack:
        try:
            import fcntl
        except ImportError:
            return stack
        with _writing(path, SpecError):
            descriptor = os.open(path, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SpecError(f"{path} is in use by a run that is still going") from None
        except OSError:
            pass
        return stack.pop_all()


@contextlib.contextmanager
def _writing(path: Path, kind: type[RainbandError] = RainbandError) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise kind(f"cannot write {path}: {error.strerror}") from None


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
