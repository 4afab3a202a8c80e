"""What a coordinator finds after its machine has lost power, and what it leaves of a deletion."""

import contextlib
import shutil
import sqlite3

import pytest

import rainband
from rainband_coordinator.store.database.connection import Database
from tests.support.by_hand import Services
from tests.support.commands import write_model
from tests.support.raw import RawRun
from tests.support.waiting import wait_for

pytestmark = pytest.mark.long

TOKEN = "secret"


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    with Services(tmp_path_factory.mktemp("power"), RAINBAND_TOKEN=TOKEN) as services:
        yield services


@pytest.fixture(scope="module")
def live(services):
    coordinator = services.coordinator()
    coordinator.state = services.folder / "state"
    services.start("ps", "--coordinator", coordinator.address)
    return coordinator


@contextlib.contextmanager
def started_from(services, state):
    coordinator = services.coordinator(state=state)
    with rainband.Client(coordinator.address, token=TOKEN) as client:
        yield client
    coordinator.process.kill()


def copy_database(source, target):
    target.mkdir()
    with (
        contextlib.closing(sqlite3.connect(source / "rainband.db")) as db,
        contextlib.closing(sqlite3.connect(target / "rainband.db")) as copy,
    ):
        db.backup(copy)


def test_only_metrics_and_output_are_left_unsynced(tmp_path):
    with contextlib.closing(Database(tmp_path / "rainband.db")) as database:
        levels = []
        for keys in ({}, {"is_synced": False}, {}):
            with database.transaction(**keys):
                levels += database._db.execute("PRAGMA synchronous").fetchone()
    assert levels == [2, 1, 2]


@pytest.mark.parametrize("generations", [1, 2])
def test_a_run_goes_on_from_a_checkpoint_that_the_database_has_missed(
    services, live, tmp_path, generations
):
    with RawRun(live.address, TOKEN, checkpoint={"interval": 1, "keep": 1}) as raw:
        session = raw.session()
        session.push()
        assert "checkpoint" in (event.kind for event in raw.run.watch(timeout=60))
        copy_database(live.state, state := tmp_path / "state")
        session.push()
        raw.run.pause()
        raw.settle()
        if generations == 2:
            raw.run.resume()
            raw.step_and_pause()
        checkpoints = live.state / "runs" / raw.run.id / "checkpoints"
        wait_for(lambda: len(list(checkpoints.iterdir())) == 1)
    shutil.copytree(live.state / "runs", state / "runs")
    with started_from(services, state) as client:
        run = client.run(raw.run.id)
        assert run.state_dict()["w"].unique().tolist() == [1 + generations]
        assert wait_for(lambda: run.info().steps == 1 + generations)


def test_a_deletion_that_was_cut_short_is_finished_or_forgotten(services, live, tmp_path):
    with rainband.Client(live.address, token=TOKEN) as client:
        gone, kept, lost = (client.submit(write_model(tmp_path)) for _ in range(3))
        for run in (gone, kept, lost):
            run.stop()
        shutil.copytree(live.state / "runs", tmp_path / "runs")
        gone.delete()
        lost.delete()
    copy_database(live.state, state := tmp_path / "state")
    runs = (tmp_path / "runs").rename(state / "runs")
    for run in (gone, kept):
        (runs / run.id / "deleted").touch()
    with started_from(services, state):
        assert [(runs / run.id).exists() for run in (gone, kept, lost)] == [False, True, True]
        assert not list(runs.glob("*/deleted"))


def test_a_deleted_runs_params_are_in_no_file_nor_in_a_later_backup(live, tmp_path):
    def holders():
        paths = [*live.state.rglob("*"), *tmp_path.glob("copy/**/*")]
        return [path for path in paths if path.is_file() and b"only-here" in path.read_bytes()]

    with rainband.Client(live.address, token=TOKEN) as client:
        run = client.submit(write_model(tmp_path), params={"key": "only-here"})
        run.stop()
        assert holders()
        run.delete()
        assert not holders()
        client.backup(tmp_path / "copy")
    assert not holders()
