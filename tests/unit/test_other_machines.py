"""What other Pythons, SQLites and Slurms lack. `make test-environments` has the real ones."""

import ctypes
import fcntl
import os
import sqlite3
import subprocess
from contextlib import closing

import pytest

from rainband.errors import RainbandError
from rainband.node import machine
from rainband.records import Point
from rainband.tensors.shared_memory import Segment, open_segment
from rainband.v1.control_pb2 import ROLE_WORKER
from rainband_coordinator.decide.records import Event
from rainband_coordinator.store.database.connection import Database
from tests.support.pages import ROOT


@pytest.fixture
def condas_python(monkeypatch):
    for module in (os, fcntl):
        for name in dir(module):
            if name.startswith(("memfd_", "MFD_")) or "SEAL" in name:
                monkeypatch.delattr(module, name)


@pytest.mark.usefixtures("condas_python")
def test_memory_is_shared_and_sealed_without_pythons_help():
    segment = Segment(4096)
    segment.renew()
    open_segment(segment.offer, 4096)[:2] = b"hi"
    assert segment.memory[:2] == b"hi"
    assert not os.get_inheritable(segment.offer.descriptor)
    with pytest.raises(PermissionError):
        os.ftruncate(segment.offer.descriptor, 0)


@pytest.mark.usefixtures("condas_python")
def test_an_old_c_library_gives_the_error_that_means_use_the_stream(monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", lambda *_, **__: object())
    with pytest.raises(OSError, match="glibc"):
        Segment(4096)


@pytest.fixture
def database():
    with closing(Database(":memory:")) as database:
        yield database


def notices(database, run):
    return [s.event.text for page in database.history.events(run, 0, ["notice"]) for s in page]


def test_a_point_is_replaced_in_a_way_that_sqlite_3_24_can_parse(database):
    statements = []
    database._db.set_trace_callback(statements.append)
    added = [database.history.add_point("a", Point("train", 1, {"loss": n})) for n in (1, 1, 2)]
    assert added == [True, False, True]
    assert list(database.history.points("a")) == [[Point("train", 1, {"loss": 2})]]
    assert "ON CONFLICT DO" not in "".join(statements)


def test_an_older_sqlite_is_refused_at_the_start(monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 7, 17))
    with pytest.raises(RainbandError, match=r"needs 3\.24 or newer"):
        Database(":memory:")


def test_a_run_is_told_once_that_its_points_are_lost(database):
    database._db.execute("CREATE TRIGGER broken BEFORE INSERT ON points BEGIN SELECT absent(); END")
    for step in (1, 2):
        with pytest.raises(sqlite3.OperationalError), database.transaction():
            database.history.add_point("a", Point("train", step, {}))
    [notice] = notices(database, "a")
    assert "some metrics or output are lost" in notice


def test_the_notice_of_a_loss_waits_for_room_on_the_disk(database):
    database._db.execute("PRAGMA query_only = ON")
    for event in (Event("a", "output", "lost"), Event("b", "state", "tried again")):
        with pytest.raises(sqlite3.OperationalError), database.transaction():
            database.history.add_events([event])
    database._db.execute("PRAGMA query_only = OFF")
    with database.transaction():
        database.drains.add("node")
    [notice] = notices(database, "a")
    assert "readonly database" in notice
    assert notices(database, "b") == []


def test_workers_keep_to_the_cpus_of_a_slurm_job_that_is_not_confined(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "_affinity", lambda: list(range(64)))
    monkeypatch.setattr(machine, "_own_cgroups", lambda *_: [tmp_path])

    def worker(job, cpus):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        monkeypatch.setenv("SLURM_CPUS_ON_NODE", cpus)
        node = machine.describe_node(ROLE_WORKER, None)
        return node.cpus, node.cpu_pool

    first, sibling, stranger = worker("1", "8"), worker("1", "8"), worker("2", "8")
    assert first == sibling != stranger
    assert first[0] == 8
    assert worker("1", "64") == worker("2", "128") == worker("", "")


@pytest.mark.parametrize("cpus", ["8", None])
@pytest.mark.parametrize("script", ["train", "workers"])
def test_srun_is_told_the_jobs_cpus_per_task(tmp_path, script, cpus):
    for name in ("scontrol", "scancel", "rainband", "rainband-coordinator"):
        (tmp_path / name).symlink_to("/bin/true")
    (tmp_path / "srun").write_text('#!/bin/sh\necho "${SRUN_CPUS_PER_TASK-None}" > told\n')
    (tmp_path / "srun").chmod(0o755)
    (tmp_path / "out/cluster").mkdir(parents=True)
    job = dict.fromkeys(["SLURM_JOB_ID", "SLURM_JOB_NUM_NODES", "SLURM_JOB_NODELIST"], "1")
    job |= {"SLURMD_NODENAME": "node", "RAINBAND_COORDINATOR": "127.0.0.1"}
    job |= {"PATH": f"{tmp_path}:{os.defpath}"} | ({"SLURM_CPUS_PER_TASK": cpus} if cpus else {})
    subprocess.run(["bash", ROOT / f"deploy/slurm/{script}.sbatch", "out"], cwd=tmp_path, env=job)
    assert (tmp_path / "told").read_text() == f"{cpus}\n"
