"""Users, what they own, their sessions, and what a trainer holds."""

import json
import sqlite3
from contextlib import closing

import pytest

import rainband
from rainband.cli import main
from rainband.rpc import tokens
from tests.support.commands import write_model

REVEALS = """
import gc, json, os
from rainband.security import Security

def export(model, folder):
    held = {each.token for each in gc.get_objects() if type(each) is Security} - {None}
    (folder / "held.json").write_text(json.dumps([sorted(held), dict(os.environ)]))
"""


@pytest.fixture
def cli(team, monkeypatch, capsys):
    """`cli(token, *words)` gives the status, the output and the remarks."""
    monkeypatch.setenv("RAINBAND_ADDRESS", team.cluster.address)
    monkeypatch.setenv("RAINBAND_TLS_CA", str(team.cluster.tls_ca))

    def cli(token, *words):
        monkeypatch.setenv("RAINBAND_TOKEN", token)
        with pytest.raises(SystemExit) as exit_:
            main([str(word) for word in words])
        return exit_.value.code, *capsys.readouterr()

    return cli


def test_a_token_is_printed_alone_and_stored_as_a_hash(team, cli):
    status, out, _ = cli(team.cluster.token, "users", "add", "cy", "--admin")
    [token] = out.splitlines()
    assert status == 0
    assert cli(token, "users")[1].count("cy (you)  admin") == 1
    with team.client(token) as cy:
        assert cy.undrain("worker-0").name == "worker-0"
    for path in team.cluster.state.rglob("*"):
        assert not path.is_file() or token.encode() not in path.read_bytes(), path
    assert cli(team.cluster.token, "users", "remove", "CY")[0] == 0
    assert "the token is missing or wrong" in cli(token, "runs")[2]


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("ADA", "already a user named ada"),
        ("Admin", "the cluster's own token"),
        ("", "cannot name a user"),
        ("\x1b[31mada", "cannot name a user"),
        ("\N{CYRILLIC SMALL LETTER A}da", "cannot name a user"),
    ],
)
def test_no_name_can_pass_for_another(team, name, complaint):
    with pytest.raises(rainband.RainbandError, match=complaint):
        team.admin.add_user(name)


def test_what_a_user_makes_is_theirs_in_every_listing(team, cli, tmp_path):
    code = write_model(tmp_path)
    team.ada.add_model("adas", code)
    team.admin.add_model("adas", code, replace=True)
    run = team.bo.submit("adas", name="bos-run", epochs=1)
    sweep = team.ada.sweep({"model": str(code), "name": "hers", "sweep": {"space": {"seed": [1]}}})
    assert run.wait(60).state == sweep.wait(60).state == "completed"
    for listing, name, owner in (
        ("runs", "bos-run", "bo"),
        ("runs", "hers-1", "ada"),
        ("sweeps", "hers", "ada"),
        ("models", "adas", "ada"),
    ):
        rows = map(str.split, cli(team.tokens["bo"], listing)[1].splitlines())
        assert [row[row.index(name) + 1] for row in rows if name in row] == [owner]
    status, _, remark = cli(team.tokens["ada"], "delete", "bos-run")
    assert (status, remark) == (
        1,
        "rainband: bos-run belongs to bo, so only bo or an admin can change it\n",
    )


def test_a_trainer_holds_its_runs_credential_and_no_other(team, tmp_path):
    run = team.ada.submit(write_model(tmp_path, REVEALS), epochs=1)
    assert run.wait(60).state == "completed"
    run.save_files(tmp_path)
    held, environment = json.loads((tmp_path / "files" / "held.json").read_text())
    credential = tokens.for_run(team.cluster.token, run.id)
    assert {credential} <= set(held) <= {credential, tokens.for_servers(credential, 1)}
    assert not [name for name in environment if name.startswith("RAINBAND_TOKEN")]


def test_signing_out_ends_that_session_on_the_coordinator(team):
    one, other = (team.sign_in(team.tokens["ada"]) for _ in range(2))
    assert b"ada" in team.request("/nodes", **one).content
    team.request("/sign-out", {}, **one)
    assert [team.request("/runs", **each).status for each in (one, other)] == [401, 200]


def test_a_session_runs_out(team):
    session = team.sign_in(team.tokens["bo"])
    with closing(sqlite3.connect(team.cluster.state / "rainband.db")) as database, database:
        database.execute("UPDATE secrets SET expires_at = expires_at - ?", [7 * 86_400])
    assert team.request("/runs", **session).status == 401


def test_removing_a_user_ends_their_sessions_watches_and_invitations(team, tmp_path):
    token = team.admin.add_user("di", admin=True)
    session = team.sign_in(token)
    with team.client(token) as di:
        run, invitation = di.submit(write_model(tmp_path), workers=2, min_workers=2), di.invite()
        watch = run.watch()
        next(watch)
        team.admin.remove_user("di")
        with pytest.raises(rainband.AuthError):
            list(watch)
    with pytest.raises(rainband.AuthError, match="cancelled"):
        team.enrol("late", invitation)
    team.admin.add_user("di")
    assert team.request("/runs", **session).status == 401
    assert team.admin.run(run.id).info().owner == "di"
    team.admin.run(run.id).stop()
