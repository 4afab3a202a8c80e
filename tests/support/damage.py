"""What happens to stored files, and a disk that can be filled."""

import contextlib
import json
import os
import sqlite3
from pathlib import Path

import psutil
import pytest

from tests.support.by_hand import succeeds


def flip_a_bit(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


@contextlib.contextmanager
def editing(path):
    """Gives a JSON file's fields, and writes them back."""
    fields = json.loads(path.read_text())
    yield fields
    path.write_text(json.dumps(fields))


@contextlib.contextmanager
def editing_record(state, name):
    """The same for a run's record in the database."""
    with contextlib.closing(sqlite3.connect(state / "rainband.db")) as db, db:
        [(text,)] = db.execute("SELECT record FROM runs WHERE name = ?", [name])
        record = json.loads(text)
        yield record
        change = record["state"], json.dumps(record), name
        db.execute("UPDATE runs SET state = ?, record = ? WHERE name = ?", change)


class SmallDisk:
    """A coordinator with its state on a tmpfs of its own, where this user may mount one."""

    def __init__(self, services):
        state = services.folder / "state"
        state.mkdir()
        script = 'mount -t tmpfs -o size=48m tmpfs "$0" && exec "$@"'
        as_root = ["--map-root-user"] * (os.getuid() != 0)
        mount = "unshare", *as_root, "--mount", "sh", "-c", script, state
        if not succeeds(*mount, "true"):
            pytest.skip("this user cannot mount a tmpfs, even in a namespace")
        self.coordinator = services.coordinator(under=mount)
        self.address = self.coordinator.address
        self.state = Path(f"/proc/{self.coordinator.process.pid}/root{state}")

    @contextlib.contextmanager
    def full(self):
        """Gives a function that takes whatever room has come free since."""
        ballast = self.state / "ballast"

        def fill():
            with contextlib.suppress(OSError), ballast.open("ab", buffering=0) as file:
                while True:
                    file.write(bytes(1 << 20))

        fill()
        yield fill
        ballast.unlink()


@contextlib.contextmanager
def unable_to_write(pid):
    """No reserve helps against this, and it needs no privilege."""
    process = psutil.Process(pid)
    limits = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (1 << 10, limits[1]))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_FSIZE, limits)
