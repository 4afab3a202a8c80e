"""The admin commands, as people and scripts see them."""

import subprocess

import pytest

from tests.support.commands import SCRIPTS, write_model
from tests.support.waiting import wait_for

MARKUP = "[red]<b>=1+1"


@pytest.fixture(scope="module")
def finished(shared_rig, tmp_path_factory):
    prints = r"print('\x1b[31m[bold]red\x1b[0m\x07 \x1b]0;title\x07end')"
    model = write_model(tmp_path_factory.mktemp("finished"), prints)
    run = shared_rig.client.submit(model, name=MARKUP, collect_stats=True)
    run.wait(60)
    return run


@pytest.mark.usefixtures("finished")
@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        *(
            (f"{verb} nobody", 1, "there is no run 'nobody'")
            for verb in ("show", "watch", "logs", "stats", "pause", "resume", "stop", "delete")
        ),
        ("export nobody --out out", 1, "there is no run 'nobody'"),
        ("drain nobody", 1, "there is no node 'nobody'"),
        ("drain ''", 1, "there is no node ''"),
        ("submit nobody", 1, "there is no registered model 'nobody'"),
        ("models show nobody", 1, "there is no registered model 'nobody'"),
        *(
            (f"{verb} '{MARKUP}'", 1, f"cannot {verb} {MARKUP}: it is completed")
            for verb in ("pause", "resume", "stop")
        ),
        (f"scale '{MARKUP}' 1", 1, f"cannot scale {MARKUP}: it is completed"),
        (f"submit model.py --name '{MARKUP}'", 1, "there is already a run named"),
        ("submit nobody.py", 2, "there is no file"),
        ("submit model.py --weights run:nobody", 2, "weights is run:nobody; there is no run"),
        ("models add a.py model.py", 2, "it would be taken for a file"),
        ("runs --state asleep", 2, "'asleep' is not a state"),
        ("runs --token-file model.py", 1, "the token must be one line"),
        ("runs --token-file wrong", 1, "the token is missing or wrong"),
        ("models --token-file wrong show nobody", 1, "the token is missing or wrong"),
    ],
)
def test_a_mistake_gets_one_line_and_its_status(cli, tmp_path, command, status, message):
    write_model(tmp_path)
    (tmp_path / "wrong").write_text("wrong")
    done = cli(command)
    [line] = done.err.splitlines()
    assert (done.status, done.out) == (status, "")
    assert message in line
    assert not (tmp_path / "out").exists()


def test_an_active_run_refuses_what_makes_no_sense_for_it(held, cli):
    name = held(8, workers=3, min_workers=2).run.name
    for command, status, message in (
        ("delete {}", 1, "stop it first"),
        ("resume {}", 1, "cannot resume"),
        ("export {} --out out", 1, "has no trained weights yet"),
        ("scale {} 4", 2, "its workers is 3"),
        ("scale {} 1", 2, "its min_workers is 2"),
    ):
        done = cli(command.format(name))
        assert (done.status, message in done.err) == (status, True), done


def test_names_and_output_print_as_text(finished, cli):
    for command in ("runs --all", f"show {finished.id}", f"watch {finished.id}"):
        assert MARKUP in cli(command).out
    logs = cli(f"logs {finished.id}").out
    assert "] [bold]red\\x07 end\n" in logs
    assert "\x1b" not in logs
    assert cli(f"logs {finished.id} --tail 1").out == "the run has completed\n"


def test_json_is_for_scripts(finished, cli):
    shown = cli(f"show {finished.id} --json").json
    assert (shown["name"], shown["state"], shown["samples"]) == (MARKUP, "completed", 64)
    assert shown in cli("runs --all --state completed --json").json
    assert shown not in cli("runs --all --state paused --json").json
    assert cli(f"stats {finished.id} --json").json["workers"][0]["batches"] == 1
    assert [node["role"] for node in cli("nodes --json").json] == ["server"] * 2 + ["worker"] * 4


def test_logs_follow_a_run_to_its_end_and_show_its_failure(cli, tmp_path):
    write_model(tmp_path, "def compute_loss(model, batch): print('so far'); raise KeyError('gone')")
    run_id = cli("submit model.py").out.strip()
    logs = cli(f"logs {run_id} --follow").out
    assert logs.count("so far") >= 3
    assert "the run has failed\nrun model-" in logs
    assert "KeyError: 'gone'" in cli(f"show {run_id}").out
    assert cli(f"watch {run_id}").status == 1


def test_deleting_a_run_removes_its_files_and_frees_its_name(cli, rig, tmp_path):
    run = rig.client.submit(write_model(tmp_path), name="brief")
    run.wait(60)
    assert list(rig.cluster.state.rglob(run.id))
    assert cli("delete brief").out == "brief deleted\n"
    assert not list(rig.cluster.state.rglob(run.id))
    assert cli("submit model.py --name brief").status == 0


@pytest.mark.usefixtures("rig")
def test_the_shell_completes_run_names(finished, monkeypatch):
    monkeypatch.setenv("_RAINBAND_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", "rainband show [r")
    monkeypatch.setenv("COMP_CWORD", "2")
    assert subprocess.run(
        [SCRIPTS / "rainband"], capture_output=True, text=True
    ).stdout.split() == [finished.name]


@pytest.mark.long
def test_up_saves_its_runs_at_ctrl_c_and_continues_them(tmp_path, monkeypatch, cli):
    def up():
        command = [SCRIPTS / "rainband", "up", "--workers", "1", "--port", "0"]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        processes.append(process)
        monkeypatch.setenv("RAINBAND_ADDRESS", process.stdout.readline().split()[-1])
        return process

    processes = []
    monkeypatch.delenv("RAINBAND_TOKEN")
    write_model(tmp_path)
    try:
        first = up()
        cli("submit model.py --name long --epochs 1000000")
        steps = wait_for(lambda: cli("show long --json").json["steps"])
        first.terminate()
        assert first.wait(60) == 0
        up()
        assert cli("show long --json").json["steps"] >= steps
        wait_for(lambda: "continuing from the checkpoint" in cli("logs long").out)
        assert "lost" not in cli("logs long").out
    finally:
        for process in processes:
            process.kill()
            process.communicate()
