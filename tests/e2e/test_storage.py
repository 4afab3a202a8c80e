"""The coordinator's state as a whole: a damaged database, bad records, backups and a full disk."""

import contextlib
import json
import os
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import rainband
from rainband.cli import main
from rainband.rpc.address import Address
from rainband.security import Security
from rainband_coordinator.store.database.connection import Database
from tests.support.by_hand import Services
from tests.support.commands import write_model
from tests.support.damage import SmallDisk, cut_short, editing_record, flip_a_bit, unable_to_write
from tests.support.pages import blocks, run_shell
from tests.support.raw import RawRun, Seat
from tests.support.waiting import wait_for
from tests.support.web import request

pytestmark = pytest.mark.long

TOKEN = "secret"


@pytest.fixture
def services(tmp_path):
    with Services(tmp_path, RAINBAND_TOKEN=TOKEN) as services:
        yield services


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    """A coordinator with a server."""
    with Services(tmp_path_factory.mktemp("live"), RAINBAND_TOKEN=TOKEN) as services:
        coordinator = services.coordinator()
        coordinator.state = services.folder / "state"
        services.start("ps", "--coordinator", coordinator.address)
        yield coordinator


@pytest.fixture(scope="module")
def stored(live, tmp_path_factory):
    """A backup with a registered model, and runs that are paused at step 1."""
    folder = tmp_path_factory.mktemp("stored")
    for name in ("good", "spec", "record", "blueprint", "size", "seat", "steps", "unstorable"):
        with RawRun(live.address, TOKEN, name=name) as raw:
            raw.step_and_pause()
    with rainband.Client(live.address, token=TOKEN) as client:
        client.add_model("registered", write_model(folder))
        assert client.backup(folder / "state") == []
    return folder / "state"


@pytest.fixture
def state(stored, tmp_path):
    return shutil.copytree(stored, tmp_path / "state")


def change(state, statement):
    with contextlib.closing(sqlite3.connect(state / "rainband.db")) as db, db:
        return db.execute(statement).fetchall()


def ruin_a_page(state):
    """One that nothing reads until someone asks for a run's metrics."""
    [(page,)] = change(state, "SELECT rootpage FROM sqlite_master WHERE name = 'points'")
    [(size,)] = change(state, "PRAGMA page_size")
    with (state / "rainband.db").open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"\xff" * size)


def start_afresh(state):
    """As a release that did not refuse would have left it."""
    (state / "rainband.db").unlink()
    Database(state / "rainband.db").close()


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (ruin_a_page, "is damaged"),
        (lambda state: cut_short(state / "rainband.db"), "is damaged"),
        (lambda state: change(state, "UPDATE models SET record = '{'"), "is damaged"),
        (lambda state: os.truncate(state / "rainband.db", 0), "is missing or empty"),
        (lambda state: (state / "rainband.db").unlink(), "is missing or empty"),
        (start_afresh, "is missing or empty"),
    ],
    ids=["a page", "cut short", "a record", "empty", "missing", "new"],
)
def test_a_database_that_is_damaged_or_lost_is_refused(services, state, damage, fault):
    damage(state)
    status, line = services.coordinator(state=state).refusal()
    assert status == 1
    assert line.startswith(f"rainband-coordinator: {state / 'rainband.db'} {fault}")
    assert "`rainband backup`" in line


@pytest.mark.skipif(not shutil.which("sqlite3"), reason="needs the sqlite3 command")
def test_the_documented_salvage_gives_a_database_that_starts(services, state):
    ruin_a_page(state)
    run_shell(blocks("docs/storage.md", "sh")[-1], state)
    with rainband.Client(services.coordinator(state=state).address, token=TOKEN) as client:
        assert client.run("good").state_dict()["w"].unique().tolist() == [1]


def test_a_database_that_is_damaged_while_in_use_does_not_end_the_coordinator(services, state):
    coordinator = services.coordinator(state=state)
    with rainband.Client(coordinator.address, token=TOKEN) as client:
        ruin_a_page(state)
        change(state, "REPLACE INTO drained VALUES ('which empties the cache of pages')")
        run = client.run("good")
        with pytest.raises(rainband.LimitError, match=r"write to its database: .*malformed"):
            run.resume()
        assert "malformed" in run.info().reason
        with pytest.raises(rainband.RainbandError, match=f"{state}/rainband.db is damaged"):
            client.backup(state.with_name("copy"))
    assert not state.with_name("copy").exists()


def test_each_bad_run_fails_alone(services, state):
    faults = {
        "spec": "cannot read the run's spec: ",
        "record": "the record of run record in rainband.db is damaged",
        "blueprint": "run blueprint has a damaged file: ",
        "size": ": OverflowError: ",
        "seat": ": ValueError: ",
        "steps": "cannot describe the run: ValueError: ",
        "unstorable": "cannot store the run: OverflowError: ",
    }
    for name in ("good", *faults):
        with editing_record(state, name) as record:
            record["state"] = "running"
            if name == "spec":
                record["spec_json"] = record["spec_json"].replace("synchronous", "telepathic")
            elif name == "record":
                del record["submitted_at"]
            elif name == "blueprint":
                cut_short(state / "runs" / record["id"] / "blueprint.pb")
            elif name == "size":
                record["origin"]["model_bytes"] = 10**400
            elif name == "seat":
                record["last_seat"] = 2**32
            elif name == "steps":
                record["progress"]["epoch"] = 2**64
                record["intent"], record["restore"] = None, record["saved"]
            elif name == "unstorable":
                record["progress"]["steps"] = 2**63
    coordinator = services.coordinator("--http", "127.0.0.1:0", state=state)
    services.start("ps", "--coordinator", coordinator.address)
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(rainband.Client(coordinator.address, token=TOKEN))
        seats = [Seat(Address.parse(coordinator.address), Security(TOKEN)) for _ in range(2)]
        for seat in seats:
            stack.callback(seat.leave)
        wait_for(lambda: [run.name for run in client.runs() if run.is_active] == ["good"])
        failures = {run.name: run.failure.message for run in client.runs(states=["failed"])}
        assert {name: fault for name, fault in faults.items() if fault in failures[name]} == faults
        good = client.run("good")
        wait_for(lambda: [seat.assignment.run_id for seat in seats].count(good.id) == 1)
        assert good.state_dict()["w"].unique().tolist() == [1]

        records = map(json.loads, coordinator.log.read_text().splitlines())
        link = next(record["link"] for record in records if "link" in record)
        assert request(link, "/runs", Authorization=f"Bearer {TOKEN}").status == 200
        for name in faults:
            run_command(coordinator.address, "show", name)
            client.run(name).delete()
        assert [run.name for run in client.runs()] == ["good"]


def run_command(address, *words):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAINBAND_TOKEN", TOKEN)
        with pytest.raises(SystemExit) as exit_:
            main([*map(str, words), "--address", address])
    assert exit_.value.code == 0


def test_backups_are_whole_while_runs_checkpoint_prune_and_are_deleted(live, services, tmp_path):
    done = threading.Event()

    def train(session):
        while not done.is_set():
            session.push()

    def come_and_go(client, model):
        while not done.is_set():
            run = client.submit(model)
            run.stop()
            run.delete()

    spec = {"name": "busy", "elements": 1 << 16, "checkpoint": {"interval": 1, "keep": 1}}
    with (
        rainband.Client(live.address, token=TOKEN) as client,
        RawRun(live.address, TOKEN, **spec) as raw,
        ThreadPoolExecutor() as pool,
    ):
        tasks = [
            pool.submit(train, raw.session()),
            pool.submit(come_and_go, client, write_model(tmp_path)),
        ]
        try:
            next(event for event in raw.run.watch(timeout=60) if event.kind == "checkpoint")
            for number in range(6):
                assert client.backup(tmp_path / f"copy-{number}") == []
        finally:
            done.set()
        for task in tasks:
            task.result()
        seat, generation = raw.seats[0].assignment.seat, 1
    assert list((live.state / "incoming").iterdir()) == []

    address = services.coordinator(state=tmp_path / "copy-5").address
    services.start("ps", "--coordinator", address)
    raw.seats = [Seat(Address.parse(address), Security(TOKEN))]
    with raw, rainband.Client(address, token=TOKEN) as client:
        raw.callback(raw.seats[0].leave)
        for info in client.runs(states=["queued"]):
            client.run(info.id).stop()
        raw.run = client.run("busy")
        session = raw.session()
        steps = raw.run.info().steps
        assert steps > 0
        assert (session.values(), session.leased) == ([steps], [steps])
        assert max(point.step for point in raw.run.metrics()) <= steps
        assignment = raw.seats[0].assignment
        assert assignment.seat > seat + 1
        assert assignment.placement.generation > generation + 1


def test_a_backup_names_damaged_files_and_copies_the_rest(services, state, tmp_path, capsys):
    [bundle] = state.glob("models/*/bundle.zip")
    shard = min(state.glob("runs/*/checkpoints/*/shard-0.safetensors"))
    flip_a_bit(bundle)
    shard.unlink()
    address, copy = services.coordinator(state=state).address, tmp_path / "copy"
    run_command(address, "backup", copy)
    said = capsys.readouterr().err.splitlines()
    assert len(said) == 2
    assert said[0].endswith(f"has a damaged file: {shard} is missing")
    assert said[1].startswith(f"warning: model registered has a damaged file: {bundle} ")

    def files(root):
        return {path.relative_to(root): path.read_bytes() for path in root.glob("*/*/**/*.*")}

    assert files(copy) == files(state)
    assert copy.stat().st_mode & 0o777 == 0o700
    with (
        rainband.Client(address, token=TOKEN) as client,
        pytest.raises(rainband.SpecError, match="is not empty"),
    ):
        client.backup(copy)
    assert files(copy) == files(state)


def test_nothing_is_assigned_until_it_has_been_stored(live):
    """The coordinator cannot write to its log either."""
    with RawRun(live.address, TOKEN) as raw:
        raw.step_and_pause()
        with unable_to_write(live.process.pid):
            with pytest.raises(rainband.LimitError, match="takes effect once it can"):
                raw.run.resume()
            # It is seated, and by the time that it is placed the seat would have been told.
            wait_for(lambda: raw.run.info().servers)
            assert "cannot write to its database" in raw.run.info().reason
            assert not raw.seats[0].assignment.seat
        raw.step_and_pause()
        assert raw.run.state_dict()["w"].unique().tolist() == [2]


def test_a_full_disk_fails_a_run_clearly_and_delete_makes_room(services, tmp_path):
    disk = SmallDisk(services)
    services.start("ps", "--coordinator", disk.address)
    for name in ("old", "older"):
        with RawRun(disk.address, TOKEN, elements=1 << 19, name=name) as raw:
            raw.step_and_pause()
    with (
        rainband.Client(disk.address, token=TOKEN) as client,
        RawRun(disk.address, TOKEN, elements=1 << 18, checkpoint={"interval": 1, "keep": 1}) as raw,
    ):
        raw.step_and_pause()
        raw.run.resume()
        session = raw.session()
        with disk.full() as fill:
            with contextlib.suppress(grpc.RpcError):  # the run may fail before the reply
                session.push()
            assert raw.settle().failure.message == (
                "cannot save a checkpoint: the coordinator cannot use its --state folder: "
                "No space left on device; the checkpoint at step 1 is kept"
            )
            assert raw.run.state_dict()["w"].unique().tolist() == [1]
            fill()
            with pytest.raises(rainband.LimitError, match="No space left"):
                client.submit(write_model(tmp_path))
            client.run("old").delete()

            os.truncate(disk.state / "reserve", 0)
            fill()
            client.run("older").delete()
            assert [run.id for run in client.runs()] == [raw.run.id]
            assert [path.name for path in disk.state.glob("runs/*")] == [raw.run.id]
        raw.run.resume()
        raw.step_and_pause()
        assert raw.run.state_dict()["w"].unique().tolist() == [2]
