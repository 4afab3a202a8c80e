import json
import sqlite3
from contextlib import closing

import pytest

from rainband.errors import NotFoundError
from rainband.records import Point
from rainband_coordinator.decide.records import Departure, Event, Failure, State
from rainband_coordinator.store.database.connection import MIGRATIONS, Database
from rainband_coordinator.store.database.history import KEPT_LINES
from rainband_coordinator.store.database.loading import load_run
from rainband_coordinator.store.database.runs import Selection
from tests.unit.test_cluster import make_run


@pytest.fixture
def database(tmp_path):
    with closing(Database(tmp_path / "rainband.db")) as database:
        yield database


def pages(database, size, **which):
    found, before = [], None
    while before is not None or not found:
        runs, before = database.runs.page(Selection(**which), before, size)
        found.append([run.name for run in runs])
    return found


def test_pages_hold_each_selected_run_once_newest_first(database):
    for number in range(7):
        run = make_run(str(number))
        run.state, run.model_name = (State.FAILED, "odd") if number % 2 else (State.QUEUED, "")
        database.runs.add(run, "")
    assert pages(database, 3) == [["6", "5", "4"], ["3", "2", "1"], ["0"]]
    assert pages(database, 2, states=[State.QUEUED]) == [["6", "4"], ["2", "0"]]
    assert pages(database, 5, model="odd") == [["5", "3", "1"]]


def test_a_page_of_huge_specs_ends_before_it_outgrows_a_message(database):
    for number in range(12):
        database.runs.add(make_run(str(number), params={"text": "x" * 900_000}), "")
    assert list(map(len, pages(database, 100))) == [10, 2]


def test_an_id_beats_a_name_and_a_name_beats_a_prefix(database):
    for run_id, name in (("ab12", "first"), ("ab34", "ab12"), ("cd56", "ab3")):
        database.runs.add(make_run(name).model_copy(update={"id": run_id}), "")
    assert [database.runs.find(text).id for text in ("ab12", "ab3", "c")] == [
        "ab12",
        "cd56",
        "cd56",
    ]
    with pytest.raises(NotFoundError, match="more than one"):
        database.runs.find("ab")


def test_only_the_newest_output_is_kept_and_every_notice(database):
    history = database.history
    history.add_events([Event("a", "notice", "first"), Event("b", "output", "quiet")])
    history.add_events(Event("a", "output", str(n)) for n in range(KEPT_LINES + 500))
    texts = [stored.event.text for page in history.events("a", 0) for stored in page]
    assert texts == ["first", *map(str, range(500, KEPT_LINES + 500))]
    assert [len(page) for page in history.events("b", 0)] == [1]


def test_a_database_of_the_first_format_opens_with_its_runs(tmp_path):
    record = (
        '{"id": "ab12", "name": "old", "spec_json": "{\\"model\\": \\"m.py\\"}", "submitted_at": 1}'
    )
    with closing(sqlite3.connect(tmp_path / "old.db")) as db, db:
        db.executescript(f"{MIGRATIONS[0]}; PRAGMA user_version = 1")
        db.execute("INSERT INTO runs VALUES (1, 'ab12', 'old', NULL, 'queued', ?)", [record])
    with closing(Database(tmp_path / "old.db")) as database:
        assert pages(database, 5) == [["old"]]
        assert database.runs.active()[0].most_workers == 1


@pytest.mark.parametrize(
    ("stored", "is_trusted"),
    [({}, True), ({"owner": "ada"}, False), ({"by_admins": False}, False)],
)
def test_a_stored_run_is_trusted_as_it_says_or_else_by_its_owner(stored, is_trusted):
    record = {"id": "ab12", "name": "old", "spec_json": "{}", "submitted_at": 1} | stored
    assert load_run(json.dumps(record)).is_trusted is is_trusted


def test_a_run_is_read_and_stored_under_the_keys_that_releases_wrote(database, tmp_path):
    view = {"samples": [8, 0], "prints": [[0.5], []]}
    kept = {
        "founder": 2,
        "fragile_step": 7,
        "camps": [{"view": view, "names": ["w0"], "reports": 1, "is_early": True}],
        "benched": {"w1": Failure(message="boom").model_dump()},
        "by_admins": True,
    }
    run = load_run(json.dumps(make_run().model_dump(by_alias=True) | kept))
    assert (run.first_seat, run.failing_step, list(run.suspended)) == (2, 7, ["w1"])
    assert run.data_groups[0].view.statistics == ([0.5], [])
    with database.transaction():
        database.runs.add(run, "")
    with closing(sqlite3.connect(tmp_path / "rainband.db")) as db:
        [(record,)] = db.execute("SELECT record FROM runs")
    assert {key: json.loads(record)[key] for key in kept} == kept


def test_a_stored_departure_of_a_suspended_worker_gets_todays_word(tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.db")) as db, db:
        db.executescript(f"{MIGRATIONS[0]}; PRAGMA user_version = 1")
        db.execute("INSERT INTO events VALUES (1, 'a', 0, 'worker_left', 'benched', 'w0', 0, '{}')")
    Database(tmp_path / "old.db").close()
    with closing(sqlite3.connect(tmp_path / "old.db")) as db:
        assert db.execute("SELECT text FROM events").fetchall() == [(Departure.SUSPENDED,)]


def test_two_evaluations_of_one_step_are_each_news_once(database):
    both = [Point("eval", 5, {"loss": 0.5}), Point("eval", 5, {"loss": 0.4})]
    with database.transaction():
        assert [database.history.add_points("run", both) for _ in range(2)] == [both, []]
        assert list(database.history.points("run")) == [both[1:]]
