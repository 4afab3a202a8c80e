"""What is deleted leaves no bytes behind, whatever SQLite's build does by default."""

import sqlite3
import time
from contextlib import closing

import pytest

from rainband_coordinator.decide.records import Model
from rainband_coordinator.decide.trials import Sweep, Trial
from rainband_coordinator.store.database.accounts import Machine, User
from rainband_coordinator.store.database.connection import MIGRATIONS, Database
from tests.unit.test_cluster import make_run

MARK = "never-to-be-found"


@pytest.fixture(autouse=True)
def a_build_that_zeroes_nothing(monkeypatch):
    def connect(*arguments, connect=sqlite3.connect, **keys):
        db = connect(*arguments, **keys)
        db.execute("PRAGMA secure_delete = OFF")
        return db

    monkeypatch.setattr(sqlite3, "connect", connect)


@pytest.fixture
def database(tmp_path):
    with closing(Database(tmp_path / "rainband.db")) as database:
        yield database


def holders(folder, text=MARK):
    return [path.name for path in folder.iterdir() if text.encode() in path.read_bytes()]


def model(spec_json):
    keys = {"id": "1", "description": "", "added_at": 0, "idempotency_key": ""}
    return Model(name="m", spec_json=spec_json, **keys)


def add_sweep(database):
    database.sweeps.add(Sweep(id="1", name="s", spec_json=MARK, submitted_at=0), "")
    database.sweeps.put_trial("1", Trial(number=1, values={"params.key": MARK}))


RUN = make_run("a", params={"key": MARK})
KINDS = {
    "run": (lambda d: d.runs.add(RUN, ""), lambda d: d.runs.remove(RUN.id)),
    "model": (lambda d: d.models.put(model(MARK)), lambda d: d.models.remove("m")),
    "replaced model": (lambda d: d.models.put(model(MARK)), lambda d: d.models.put(model("{}"))),
    "sweep": (add_sweep, lambda d: d.sweeps.remove("1")),
    "user": (
        lambda d: d.accounts.add_user(User(MARK, False, 0)),
        lambda d: d.accounts.remove_user(MARK),
    ),
    "machine": (
        lambda d: d.accounts.add_machine(Machine(MARK, 0), b""),
        lambda d: d.accounts.remove_machine(MARK),
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_deletion_leaves_nothing_in_the_database_or_its_log(database, tmp_path, kind):
    add, remove = KINDS[kind]
    with database.transaction():
        add(database)
    assert holders(tmp_path)
    with database.transaction():
        remove(database)
    assert not holders(tmp_path)


def test_a_reader_delays_the_erasing_and_holds_nothing_up(database, tmp_path):
    with database.transaction():
        database.runs.add(RUN, "")
    with closing(sqlite3.connect(tmp_path / "rainband.db")) as backup:
        backup.execute("BEGIN")
        backup.execute("SELECT * FROM runs").fetchall()
        start = time.monotonic()
        with database.transaction():
            database.runs.remove(RUN.id)
        assert time.monotonic() - start < 4  # SQLite would wait for 5 s
        assert holders(tmp_path)
    database.erase()
    assert not holders(tmp_path)


def test_what_an_earlier_release_deleted_is_erased_when_the_database_is_opened(tmp_path):
    with closing(sqlite3.connect(tmp_path / "rainband.db")) as db:
        db.executescript(f"{';'.join(MIGRATIONS[:4])}; PRAGMA user_version = 4")
        for statement in (f"INSERT INTO models VALUES ('m', '{MARK}')", "DELETE FROM models"):
            with db:
                db.execute(statement)
    assert holders(tmp_path)
    with closing(Database(tmp_path / "rainband.db")):
        assert not holders(tmp_path)
