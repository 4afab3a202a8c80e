"""Writes the stream of a coordinator's state to a folder, here or in a bucket."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Generator, Iterable
from itertools import groupby
from pathlib import Path, PureWindowsPath

from rainband import stores
from rainband.calls.connection import Connection, unless_stalled
from rainband.calls.out_folder import OutFolder
from rainband.disk.writing import write_atomically
from rainband.errors import RainbandError, SpecError
from rainband.v1 import control_pb2 as pb


def back_up(connection: Connection, folder: Path) -> list[str]:
    """Gives what the coordinator found damaged. A copy that is not whole is removed again."""

    def attempt() -> list[str]:
        try:
            # One file is a key.
            return _copy(
                connection, lambda name, data: write_atomically(folder / name, data, 0o600)
            )
        except BaseException:
            for path in folder.iterdir():
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
            raise

    is_new = not os.path.lexists(folder)
    with OutFolder(folder).claim():
        if any(folder.iterdir()):
            raise SpecError(f"{folder} is not empty; a backup needs a new or an empty folder")
        if is_new:
            folder.chmod(0o700)  # as the coordinator makes its own
        connection.make_contact()
        return connection.retry(attempt, connection.patience)


def back_up_to_store(connection: Connection, url: str) -> list[str]:
    """The same, but with the CA's key encrypted."""
    store, root = stores.locate(url)
    with stores.reaching(url, "list"):
        if stores.names_under(store, root):
            raise SpecError(f"{stores.shown(url)} is not empty; a backup needs an empty folder")
    written: list[str] = []

    def write(name: str, chunks: Iterable[bytes]) -> None:
        with tempfile.TemporaryDirectory(prefix="rainband-") as folder:
            write_atomically(path := Path(folder, "file"), chunks, 0o600)
            with stores.reaching(url, "write"):
                stores.put(store, path, f"{root}/{name}")
            written.append(f"{root}/{name}")

    def attempt() -> list[str]:
        try:
            return _copy(connection, write, seals_keys=True)
        except BaseException:
            with contextlib.suppress(Exception):  # without a database, it is refused anyway
                while written:
                    store.rm_file(written.pop())
            raise

    connection.make_contact()
    return connection.retry(attempt, connection.patience)


def _copy(
    connection: Connection, write: Callable[[str, Iterable[bytes]], None], seals_keys: bool = False
) -> list[str]:
    damage: list[str] = []

    def chunks() -> Generator[tuple[str, bytes], None, None]:
        path, stream = "", connection.stub.BackUp(pb.BackUpRequest(seals_keys=seals_keys))
        with contextlib.closing(unless_stalled(stream)) as replies:
            for reply in replies:
                if reply.damage:
                    damage.append(reply.damage)
                else:
                    path = reply.path or path
                    yield path, reply.data

    with contextlib.closing(chunks()) as everything:
        for path, own in groupby(everything, key=lambda chunk: chunk[0]):
            parsed = PureWindowsPath(path)  # which takes either slash for a separator
            if parsed.anchor or not parsed.parts or ".." in parsed.parts:
                raise RainbandError(
                    f"the coordinator sent {path!r}, which is not inside the backup"
                )
            write(path, (data for _, data in own))
    return damage
