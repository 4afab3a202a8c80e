"""The people and the machines that a release let in need no new invitation from today's code."""

import signal
import sqlite3
import time
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

import rainband
from rainband.hosting.membership import host_name
from rainband.rpc.address import Address
from rainband.rpc.invitation import Invitation
from tests.compat.comparing import assert_same_bits
from tests.compat.recorded import ANY_HOST, RELEASES, unpack
from tests.support.homes import Command

pytestmark = [pytest.mark.long, pytest.mark.timeout(300)]


@pytest.fixture(
    scope="module",
    params=[release for release in RELEASES if release.name != "43e789b"],  # it had no users
    ids=lambda release: release.name,
)
def folder(request, tmp_path_factory):
    folder = unpack(request.param / "state.zip", tmp_path_factory.mktemp("team"))
    with closing(sqlite3.connect(folder / "state/rainband.db")) as database, database:
        # An invitation lasts a year at most, and the recording must last longer.
        database.execute(
            "UPDATE secrets SET expires_at = ? WHERE kind IN ('join', 'login')",
            [time.time() + 3600],
        )
    return folder


@pytest.fixture(scope="module")
def head(folder):
    """It has another port than it had, so the login is given that one."""
    with rainband.LocalCluster(0, 1, folder / "state", listen="127.0.0.1:0") as cluster:
        (folder / "homes/ada/rainband/login/address").write_text(cluster.address)
        yield cluster


@pytest.fixture
def accept(folder, head):
    """`accept(home, invitation, *flags)` runs the command that a recorded invitation is for."""
    with ExitStack() as stack:

        def accept(home, name, *flags):
            recorded = Invitation.parse((folder / "invitations" / name).read_text())
            invitation = replace(recorded, address=Address.parse(head.address))
            command = Command(folder / "homes" / home, invitation.command, invitation, *flags)
            stack.callback(command.end, signal.SIGKILL)
            return command

        yield accept


@pytest.fixture
def ada(folder, head, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(folder / "homes/ada"))
    with rainband.Client() as client:
        yield client


def test_a_login_still_works_and_has_the_rights_that_it_had(ada):
    assert (ada.whoami().name, ada.whoami().is_admin) == ("ada", False)
    assert ada.run("script").last_seen.owner == "ada"
    with pytest.raises(rainband.ForbiddenError):
        ada.run("synchronous").resume()


def test_a_machine_joins_again_and_finishes_a_users_run(folder, accept, ada):
    [state] = (folder / "homes/box/rainband").iterdir()
    state.rename(state.with_name(state.name.replace(ANY_HOST, host_name())))
    box = accept("box", "used", "--port=0")
    assert box.line("has joined").startswith("box has")
    assert box.line("has joined").endswith("with 1 worker and a server")
    [machine] = (machine for machine in ada.machines() if machine.nodes)
    assert (machine.name, *machine.nodes) == ("box", "box-server", "box-worker-0")

    run = ada.run("script")
    run.resume()
    assert run.wait(120).state == "completed"
    assert_same_bits(folder / "finished/script/model.safetensors", run.state_dict())


def test_open_invitations_still_admit_a_machine_and_a_person(accept):
    machine = accept("crate", "machine", "--name=crate", "--workers=0", "--port=0")
    assert machine.line("has joined").startswith("crate has")
    assert accept("bo", "person").line("logged in").endswith("as bo")


def test_a_used_invitation_admits_no_other_machine(accept):
    assert "has been used up" in accept("stranger", "used", "--port=0").line("rainband:")
