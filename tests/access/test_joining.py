"""`rainband up --listen` and `rainband join`, as processes with a home each, on loopback."""

import signal
import socket
import sqlite3
from contextlib import ExitStack, closing

import psutil
import pytest

import rainband
from tests.deploy.job import Job
from tests.support.homes import Command
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.long, pytest.mark.timeout(300)]


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:

        def start(home, *words):
            command = Command(tmp_path / home, *words)
            stack.callback(command.end, signal.SIGKILL)
            return command

        yield start


@pytest.fixture
def up(start):
    """`up(*flags)` starts the head, on the same port each time."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        listen = f"127.0.0.1:{holder.getsockname()[1]}"
        yield lambda *flags: start("head", "up", "--listen", listen, "--workers=0", *flags)


def test_a_machine_outlasts_deaths_and_reboots_until_it_is_revoked(
    start, up, tmp_path, monkeypatch
):
    head = up("--servers=0")
    join = [*head.line("rainband join").split()[1:], "--name=box", "--port=0"]
    box = start("box", *join)
    assert box.line("has joined").endswith("with 1 worker and a server")
    assert join[1] not in psutil.Process(box.process.pid).cmdline()
    assert "has joined already" in start("box", *join).line("rainband:")

    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "head"))
    with rainband.Client() as client:  # it finds the address, the CA and the token
        job = Job(tmp_path)
        run = client.submit(job.spec, **{"checkpoint.interval": 1000})

        def advance(step):
            job.move_gate(step)
            wait_for(lambda: (info := run.info()).steps == step and not info.reason, timeout=120)

        advance(4)
        box.service("rainband_worker").kill()
        assert "box-worker-0 died: killed by signal 9" in box.line("starting it again")
        advance(8)

        box.process.terminate()
        box.line("handing the work over")
        job.move_gate(9)
        assert box.process.wait(120) == 0
        assert run.info().steps >= 8

        # A power cut, after which the invitation is gone and the head is the last to start.
        client.cancel_invitations()
        client.backup(tmp_path / "copy")
        head.end(signal.SIGKILL)
        box = start("box", *join)
        box.line("trying again until it answers")
        head = up("--servers=0", "--state", tmp_path / "copy")
        assert box.line("has joined").startswith("box has")
        job.open_gate()
        assert run.wait(120).state == "completed"
        assert not [event for event in run.logs() if "rolling back" in event.text]

        client.revoke_machine("box")
        assert client.nodes() == []
        assert "credential has been revoked" in box.line("rainband:")
        assert box.process.wait(60) == 1
        assert "has been revoked, and the invitation" in start("box", *join).line("rainband:")

        anew = start("box", "join", client.invite(), "--name=box", "--advertise=127.0.0.1:1")
        assert "so it runs no server" in anew.line("cannot reach this machine")
        assert anew.line("has joined").endswith("with 1 worker")
    assert head.end(signal.SIGTERM) == 0
    assert not (tmp_path / "head" / "rainband" / "login").exists()
    with closing(sqlite3.connect(tmp_path / "copy" / "rainband.db")) as database:
        assert database.execute("SELECT * FROM drained").fetchall() == []
