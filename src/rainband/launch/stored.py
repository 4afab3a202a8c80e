"""Reaches the run that an `--out` folder has kept, by a cluster on a copy of its state."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rainband.calls.out_folder import MODEL, OutFolder
from rainband.client import Client
from rainband.errors import SpecError, StateError
from rainband.handle import Run
from rainband.local import LocalCluster
from rainband.stores import url_in


def folder_named(reference: str) -> OutFolder | None:
    """None if it stands for a run on a cluster."""
    if url_in(reference) or not (folder := OutFolder(Path(reference).expanduser())).holds_run():
        return None
    if not folder.has_bookmark():
        raise SpecError(
            f"{folder.path} has results, but no checkpoints; its weights are {folder.path / MODEL}"
        )
    return folder


def copy_state(folder: OutFolder, target: Path) -> str:
    """Gives the id of its run. The files of runs never change, so the two share those."""
    bookmark = folder.read_bookmark()
    if bookmark.address:
        raise SpecError(
            f"the run in {folder.path} is on a cluster; name it as {bookmark.run_id}, "
            f"with --address {bookmark.address}"
        )
    with folder.claim():
        source = folder.cluster_state
        shutil.copytree(source / "runs", target / "runs", copy_function=_share)
        target.chmod(0o700)
        for database in source.glob("*.db*"):
            shutil.copyfile(database, target / database.name)
    return bookmark.run_id


@contextmanager
def opened(folder: OutFolder) -> Iterator[Run]:
    with tempfile.TemporaryDirectory(prefix="rainband-") as state:
        run_id = copy_state(folder, Path(state))
        with LocalCluster(0, 0, state) as cluster, cluster.client() as client:
            yield at_rest(client, run_id)


def at_rest(client: Client, run_id: str) -> Run:
    """A launcher that was killed has left its run active."""
    if (run := client.run(run_id)).last_seen.is_active:
        with suppress(StateError):
            run.pause()
        run.wait()
    return run


def _share(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
