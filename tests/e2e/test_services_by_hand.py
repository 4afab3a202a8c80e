"""The three service commands, started one by one as on a real cluster."""

import json
import socket
import subprocess

import pytest

from tests.support.commands import SCRIPTS, load_trained, run_train, write_model
from tests.support.waiting import wait_for


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts `rainband-NAME`, with its output in `NAME.out` and its log in `NAME.log`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    processes = []

    def start(name, *flags):
        with (
            (tmp_path / f"{name}.out").open("w") as out,
            (tmp_path / f"{name}.log").open("w") as log,
        ):
            command = [SCRIPTS / f"rainband-{name}", *flags]
            processes.append(subprocess.Popen(command, stdout=out, stderr=log))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


def records(log):
    return [json.loads(line) for line in log.read_text().split("\n")[:-1]]


@pytest.mark.long
def test_they_train_a_run_log_json_and_end_cleanly(start, tmp_path, monkeypatch):
    # No token is given: the coordinator makes one, and the same user's commands find it.
    coordinator = start("coordinator", "--listen", "127.0.0.1:0", "--state", "state")
    log = tmp_path / "coordinator.log"
    [address] = wait_for(lambda: [r["address"] for r in records(log) if r["event"] == "listening"])
    server = start("ps", "--coordinator", address)
    monkeypatch.setenv("RAINBAND_COORDINATOR", address)
    monkeypatch.setenv("RAINBAND_NAME", "from-the-variable")
    worker = start("worker", "--name", "from-the-flag")

    model = write_model(tmp_path, "print('imported')")
    done = run_train(model, "--address", address, "--out", "out", "--batch-size", 8)
    assert done.returncode == 0, done.stderr
    assert "completed: 8 steps, 64 samples" in done.stdout
    assert "[from-the-flag] imported" in done.stderr
    assert load_trained(model, tmp_path / "out").weight.isfinite().all()

    for name, process in {"worker": worker, "ps": server, "coordinator": coordinator}.items():
        process.terminate()
        assert process.wait(timeout=30) == 0
        assert (tmp_path / f"{name}.out").read_text() == ""
        logged = records(tmp_path / f"{name}.log")
        assert {record["service"] for record in logged} == {f"rainband-{name}"}
        assert all(record["event"] and record["timestamp"] for record in logged)
        assert {record["level"] for record in logged} <= {"info", "warning"}


def test_a_port_in_use_is_one_line_that_names_it(start, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert start("coordinator", "--listen", address, "--state", "state").wait(timeout=30) == 1
    [line] = (tmp_path / "coordinator.log").read_text().splitlines()
    assert address in line
    assert "in use" in line
