"""A worker that is killed leaves no process and none of the user's code behind."""

import os
import signal
from contextlib import suppress

import psutil
import pytest

import rainband
from rainband_worker.agent import folders
from tests.chaos.rig import is_gone
from tests.support.by_hand import Services
from tests.support.commands import write_model
from tests.support.raw import zipped
from tests.support.waiting import wait_for

TOKEN = "for-this-test-only"

BUSY = """
import itertools, pathlib, subprocess

def build_model(params):
    subprocess.Popen(["sleep", "600"])
    pathlib.Path(params["sign"]).touch()
    sum(itertools.repeat(0))  # for ever, and no other thread of Python's gets a turn
"""


def kill_agent(agent, spawner):
    agent.kill()


def kill_its_group(agent, spawner):
    os.killpg(agent.pid, signal.SIGKILL)


def kill_agent_and_spawner(agent, spawner):
    spawner.suspend()
    agent.kill()
    spawner.kill()


@pytest.mark.long
def test_a_busy_trainer_its_children_and_its_code_go_with_the_worker(tmp_path):
    work, sign = tmp_path / os.fsdecode(b"work-\xff"), tmp_path / "busy"
    work.mkdir()
    with Services(tmp_path, RAINBAND_TOKEN=TOKEN) as services:
        address = services.coordinator().address
        # The first leaves nobody to remove its folder, until the next worker starts.
        for kill in (kill_agent_and_spawner, kill_agent, kill_its_group):
            flags = "--coordinator", address, "--work-dir", work
            agent = psutil.Process(services.start("worker", *flags, under=["setsid"]).process.pid)
            with rainband.Client(address, token=TOKEN) as client:
                model = write_model(tmp_path, BUSY)
                run = client.submit(model, loader_workers=1, params={"sign": str(sign)})
                wait_for(sign.exists)
                family = agent.children(recursive=True)
                try:
                    assert "sleep" in [process.name() for process in family]
                    assert len(list(work.glob("*/code/model.py"))) == 1
                    [spawner] = agent.children()
                    kill(agent, spawner)
                    wait_for(lambda family=family: all(map(is_gone, family)), timeout=20)
                finally:
                    for process in family:
                        with suppress(psutil.NoSuchProcess):
                            process.kill()
                assert len(list(work.iterdir())) == (kill is kill_agent_and_spawner)
                run.stop()
                sign.unlink()


def test_clearing_up_spares_a_live_workers_folder_and_all_that_is_not_a_workers(tmp_path):
    for name in ("rainband-worker-dead", "rainband-out"):
        (tmp_path / name / "code").mkdir(parents=True)
        (tmp_path / name / "lock").touch()
    (tmp_path / "rainband-worker-link").symlink_to("rainband-out")
    (tmp_path / "rainband-worker-notes").mkdir()
    with folders.unpacked(zipped({"model.py": ""}), tmp_path) as code:
        folders.remove_abandoned(tmp_path)
        assert (code / "model.py").exists()
    left = {path.name.removeprefix("rainband-") for path in tmp_path.iterdir()}
    assert left == {"out", "worker-link", "worker-notes"}
    assert (tmp_path / "rainband-out" / "code").exists()


def test_a_work_folder_that_cannot_be_written_is_named(tmp_path):
    with (
        pytest.raises(rainband.RainbandError, match=r"in \S+gone: No such file.*--work-dir"),
        folders.unpacked(zipped({"model.py": ""}), tmp_path / "gone"),
    ):
        pass
