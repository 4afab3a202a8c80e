"""Writes the stream of a coordinator's state to a folder."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path, PureWindowsPath

from rainband.calls.connection import Connection, unless_stalled
from rainband.calls.out_folder import OutFolder
from rainband.disk.writing import write_atomically
from rainband.errors import RainbandError, SpecError
from rainband.v1 import control_pb2 as pb


def back_up(connection: Connection, folder: Path) -> list[str]:
    """Gives what the coordinator found damaged. A copy that is not whole is removed again."""

    def attempt() -> list[str]:
        try:
            stream = connection.stub.BackUp(pb.BackUpRequest())
            with contextlib.closing(unless_stalled(stream)) as replies:
                return _write(folder, replies)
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


def _write(folder: Path, replies: Iterable[pb.BackUpResponse]) -> list[str]:
    damage: list[str] = []

    def chunks() -> Iterator[tuple[str, bytes]]:
        path = ""
        for reply in replies:
            if reply.damage:
                damage.append(reply.damage)
            else:
                path = reply.path or path
                yield path, reply.data

    for path, own in groupby(chunks(), key=lambda chunk: chunk[0]):
        parsed = PureWindowsPath(path)  # which takes either slash for a separator
        if parsed.anchor or not parsed.parts or ".." in parsed.parts:
            raise RainbandError(f"the coordinator sent {path!r}, which is not inside the backup")
        write_atomically(folder / path, (data for _, data in own), mode=0o600)  # one is a key
    return damage
