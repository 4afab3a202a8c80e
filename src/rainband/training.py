"""`rainband.train`: from a model file to trained weights, in one call."""

import contextlib
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from rainband.calls.out_folder import MODEL, RUNS, OutFolder, default_folder, read_state_dict
from rainband.calls.submission import Submission, check_installed_here
from rainband.client import Client
from rainband.errors import SpecError, StateError
from rainband.launch.interrupts import interruptible
from rainband.launch.launcher import Launch
from rainband.launch.progress import display
from rainband.launch.resuming import find_bookmark
from rainband.node.machine import require_extra
from rainband.records import Listener, RunResult
from rainband.security import Security
from rainband.spec.files import Source


def train(
    source: Source | Submission,
    *,
    out: str | os.PathLike[str] | None = None,
    address: str | None = None,
    security: Security | None = None,
    resume: bool = False,
    overwrite: bool = False,
    tensorboard: str | os.PathLike[str] | None = None,
    progress: bool | Listener = True,
    **keys: object,
) -> RunResult:
    """Trains a model file, a spec file, a `RunSpec` or a registered model, and waits for it.

    `keys` override the spec's, with `alpha`, `sync_freq` and `lr` as shortcuts. With `script=True`
    the file is a script, whose arguments are `args`. With `torchrun=True` it is one for torchrun.
    That has no results but its files, so its `out` is by default a new folder under `runs/`.

    Without `address` or `RAINBAND_ADDRESS`, the run gets an embedded cluster. With one, `security`
    takes the place of the `RAINBAND_TOKEN` and `RAINBAND_TLS_*` variables. `progress` is whether
    to report on standard error, or a function to call with each event instead. An embedded cluster
    writes event files in the folder `tensorboard`.

    A failed run raises `RunFailedError`. Ctrl-C and SIGTERM raise `KeyboardInterrupt`, once an
    embedded run has been saved in `out`; `resume=True` continues it.
    """
    if resume and overwrite:
        raise SpecError("--resume continues a run and --overwrite replaces it; choose one")
    if resume and out is None:
        raise SpecError("resume needs out, the folder of the run to continue")
    address = address or os.environ.get("RAINBAND_ADDRESS") or None
    submission = make_submission(source, keys, address, security)
    submission.secrets()  # raises if one has no value
    if not address:
        check_installed_here(submission.spec)
    if tensorboard and address:
        raise SpecError("on a standing cluster, --tensorboard is a flag of the coordinator")
    if tensorboard:
        require_extra("tensorboard", "--tensorboard")
    if out is None and submission.spec.torchrun:
        stem = submission.spec.name or submission.model_name or Path(submission.spec.torchrun).stem
        out = default_folder(RUNS, stem, reuse=overwrite)

    with contextlib.ExitStack() as unless_kept, contextlib.ExitStack() as stack:
        stack.enter_context(interruptible())
        folder = OutFolder(Path(tempfile.mkdtemp(prefix="rainband-") if out is None else out))
        discard = partial(shutil.rmtree, folder.path, ignore_errors=True)
        if out is None:
            unless_kept.callback(discard)
        stack.enter_context(folder.claim())
        bookmark = find_bookmark(folder, submission, address) if resume else None
        if not (resume or overwrite):
            folder.check_free()
        if progress is True:
            progress = stack.enter_context(display(sys.stderr))
        launch = Launch(submission, folder, bookmark, progress or None, keep=out is not None)
        info = launch.on_cluster(address, security) if address else launch.embedded(tensorboard)
        unless_kept.pop_all()

    load = partial(read_state_dict, folder.path.absolute() / MODEL)
    if info.is_torchrun:
        load = partial(_refuse_weights, folder.files.path)
    if out is None:
        weakref.finalize(load, discard)
    return RunResult(**vars(info), out=None if out is None else folder.path, _load=load)


def _refuse_weights(files: Path) -> dict[str, Any]:
    raise StateError(f"a torchrun script saves its own weights; load them from {files}")


def make_submission(
    source: Source | Submission,
    keys: Mapping[str, object],
    address: str | None,
    security: Security | None,
) -> Submission:
    """Only a registered model's name takes a call to the cluster."""

    def find_model(name: str) -> Mapping[str, object]:
        if not (address or os.environ.get("RAINBAND_ADDRESS")):
            raise SpecError(
                f"{name}: there is no such file; if it is a registered model, add --address"
            )
        with Client(address, security=security) as client:
            return client.model(name).spec

    return Submission.of(source, keys, find_model)
