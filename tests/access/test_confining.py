"""A user's model file is not the admin, under `up`, on a joined machine or on a worker by hand."""

import json
import signal
import sys
from contextlib import ExitStack

import pytest

import rainband
from rainband.cli import main
from rainband.disk import xdg
from rainband.node import landlock
from rainband.rpc import tokens
from tests.support import without_landlock
from tests.support.by_hand import Services
from tests.support.commands import write_model
from tests.support.homes import Command
from tests.support.waiting import pause_all, wait_for
from tests.support.wheels import only_from, write_wheel

needs_landlock = pytest.mark.skipif(not landlock.version(), reason="this kernel has no Landlock")

LOOKS = """
import json, os, pathlib, rainband

def is_readable(path):
    try:
        return bool(pathlib.Path(path).read_bytes())
    except PermissionError:
        return False

def build_model(params):
    try:
        who = rainband.Client().whoami().name if params.get("calls") else None
    except rainband.RainbandError:
        who = None
    print("saw", json.dumps([who, [path for path in params["paths"] if is_readable(path)]]))
    if params.get("loads"):
        pathlib.Path("downloaded").mkdir(exist_ok=True)
        pathlib.Path("downloaded/set").write_text("")
        assert len(list(torch.utils.data.DataLoader(train_data(), 32, num_workers=1))) == 2
    return nn.Linear(4, 2)
"""


def seen_by(client, model, paths, **params):
    """Whom a plain client is in that run, and which of the paths it can read."""
    run = client.submit(model, params={"paths": list(map(str, paths)), **params}, epochs=1)
    return outcome_of(run)


def outcome_of(run):
    result = run.wait(120)
    assert result.state == "completed", result.failure
    [line] = {event.text for event in run.logs() if event.text.startswith("saw ")}
    return json.loads(line.removeprefix("saw "))


@needs_landlock
@pytest.mark.long
def test_a_users_packages_are_confined_too_and_are_nobody_elses(team, tmp_path):
    key, packages = team.cluster.state / "tls/ca.key", xdg.state_home() / "rainband/packages"
    write_wheel(tmp_path / "wheels", "extra")
    model = write_model(tmp_path, f"import extra\n{LOOKS}")
    keys = {"requires": ["extra"], "env": only_from(tmp_path / "wheels")}
    before = set(packages.glob("*/*/extra.py"))
    assert outcome_of(team.ada.submit(model, params={"paths": [str(key)]}, **keys))[1] == []
    [adas] = set(packages.glob("*/*/extra.py")) - before
    assert outcome_of(team.bo.submit(model, params={"paths": [str(adas)]}, **keys))[1] == []


@needs_landlock
def test_only_code_that_admins_sent_and_started_is_free(team, tmp_path):
    model, key = write_model(tmp_path, LOOKS), str(team.cluster.state / "tls/ca.key")
    assert seen_by(team.ada, model, [key])[1] == []
    with team.client(team.admin.add_user("eve", admin=True)) as eve:
        assert seen_by(eve, model, [key])[1] == [key]
    team.ada.add_model("from-ada", model)
    team.admin.add_model("from-admin", model)
    assert seen_by(team.admin, "from-ada", [key])[1] == []
    assert seen_by(team.ada, "from-admin", [key])[1] == []
    assert seen_by(team.admin, "from-admin", [key])[1] == [key]


@needs_landlock
def test_a_server_still_maps_a_confined_trainers_memory(team, tmp_path):
    changes = """
        import time

        def compute_loss(model, batch):
            time.sleep(0.05)
            return model(batch[0]).sum()
    """
    team.ada.submit(write_model(tmp_path, changes), epochs=10_000)
    with open(f"/proc/{team.cluster.pids['server-0']}/maps") as maps:  # noqa: PTH123
        wait_for(lambda: maps.seek(0) or "memfd:rainband-" in maps.read())
    pause_all(team.admin)


@needs_landlock
@pytest.mark.long
@pytest.mark.timeout(300)
def test_up_and_join_hide_their_secrets_and_give_no_node_the_admins_token(tmp_path, monkeypatch):
    head, box, backup = tmp_path / "head", tmp_path / "box", tmp_path / "backups" / "ca.key"
    model = write_model(tmp_path, LOOKS)
    backup.parent.mkdir()
    backup.write_text("a key")
    with ExitStack() as stack:
        up = Command(head, "up", "--listen=127.0.0.1:0", "--workers=1", "--hide", backup.parent)
        stack.callback(up.end, signal.SIGKILL)
        invitation = up.line("rainband join").split()[-1]
        monkeypatch.setenv("XDG_CONFIG_HOME", str(head))
        admin = stack.enter_context(rainband.Client())
        ada = stack.enter_context(rainband.Client(token=admin.add_user("ada")))
        token, worker = (head / "rainband/token").read_text(), up.service("rainband_worker")
        for node in (worker, up.service("rainband_ps")):
            assert node.environ()["RAINBAND_TOKEN"] == tokens.for_nodes(token)

        paths = [
            head / "rainband/token",
            head / "rainband-state/tls/ca.key",
            head / "0.log",
            backup,
        ]
        paths += [
            f"/proc/{each.pid}/environ" for each in (worker, up.service("rainband_coordinator"))
        ]
        assert seen_by(ada, model, [*paths, model], calls=True, loads=True) == [None, [str(model)]]
        assert seen_by(admin, model, paths, calls=True) == ["admin", list(map(str, paths))]

        admin.drain("worker-0")
        joined = Command(box, "join", invitation, "--port=0", "--state=machine")
        stack.callback(joined.end, signal.SIGKILL)
        joined.line("has joined")
        paths = [box / "machine/token", box / "machine/server.key"]
        assert seen_by(ada, model, paths, loads=True) == [None, []]


@pytest.mark.long
@pytest.mark.timeout(300)
def test_a_worker_that_cannot_confine_takes_users_runs_only_once_allowed(team, tmp_path, request):
    model, token = write_model(tmp_path, LOOKS), tmp_path / "node-token"
    token.write_text(tokens.for_nodes(team.cluster.token))
    flags = ["--coordinator", team.cluster.address, "--tls-ca", team.cluster.tls_ca]
    flags += ["--token-file", token]
    under = sys.executable, without_landlock.__file__
    team.admin.drain("worker-0")
    request.addfinalizer(lambda: team.admin.undrain("worker-0"))
    with Services(tmp_path) as services:
        old = services.start("worker", *flags, "--name=old", under=under)
        waiting = team.ada.submit(model, params={"paths": [str(token)]}, epochs=1)
        assert seen_by(team.admin, model, []) == [None, []]
        assert "--allow-unconfined" in old.log.read_text()
        assert [node.name for node in team.admin.nodes() if node.admins_only] == ["old"]
        assert waiting.info().state == "queued"
        assert "old lacks Landlock" in waiting.info().reason
        assert "--allow-unconfined" in waiting.info().reason

        services.start("worker", *flags, "--allow-unconfined", under=under)
        assert outcome_of(waiting) == [None, [str(token)]]


def test_the_node_token_is_printed_from_the_clusters_and_made_with_certificates(
    team, tmp_path, monkeypatch, capsys
):
    def cli(*words):
        with pytest.raises(SystemExit) as exit_:
            main([str(word) for word in words])
        return exit_.value.code, *capsys.readouterr()

    cli("certs", "--out", tmp_path)
    made = (tmp_path / "node-token").read_text()
    assert made.strip() == tokens.for_nodes((tmp_path / "token").read_text())
    for name in ("token", "node-token"):
        assert cli("node-token", "--token-file", tmp_path / name) == (0, made, "")
    monkeypatch.setenv("RAINBAND_TOKEN", team.tokens["ada"])
    status, _, complaint = cli("node-token")
    assert (status, "this is a user's" in complaint) == (2, True)
