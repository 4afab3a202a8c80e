"""A torchrun script's run through the commands, the SDK, sweeps and the console."""

import json
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

import rainband
from rainband.cli import main
from rainband.spec import load_spec
from tests.support.commands import train_command, write_model
from tests.support.waiting import wait_for
from tests.torchrun.support import SCRIPTS, ended, returned, submit, told

SCRIPT = SCRIPTS / "quadratic.py"


@pytest.fixture
def cli(cluster, client, tmp_path, monkeypatch, capsys):
    """Gives what a command prints, with single spaces, if it exits with that status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAINBAND_ADDRESS", cluster.address)
    monkeypatch.setenv("RAINBAND_TOKEN", cluster.token)

    def cli(line, status=0):
        with pytest.raises(SystemExit) as exit_:
            main(shlex.split(line))
        text = "".join(capsys.readouterr())
        assert exit_.value.code == status, text
        return "\n".join(" ".join(line.split()) for line in text.splitlines())

    return cli


def test_a_run_from_the_command_line(cli, client, tmp_path):
    train = f"train {SCRIPT} --torchrun --workers 2 --name parabola --set collect_stats=true"
    lines = cli(f"{train} -- --lr 0.25").splitlines()
    assert "[rank1] rank 1 begins at 16" in lines
    assert lines[0].startswith("parabola completed: 4 steps in")
    assert lines[1:3] == ["logged: loss 4, distance 1", "files: runs/parabola/files"]
    assert any(line.startswith("step 4, loss 4") for line in lines)
    out = Path("runs/parabola")
    assert {path.name for path in out.glob("[!.]*")} == {"files", "metrics.jsonl", "summary.json"}
    assert (out / "files/place.txt").read_text() == "1"
    assert json.loads((out / "summary.json").read_text())["starts"] == 1
    assert "already complete" in cli(f"{train} --resume -- --lr 0.25", 2)

    shown = cli("show parabola").splitlines()
    assert {"mode: torchrun", "starts: 1", "steps: 4", f"model: {SCRIPT}"} <= set(shown)
    assert "batch_size" not in cli("show parabola --spec")
    assert "parabola admin completed 4 " in cli("runs")
    assert "rank 0 begins" not in (log := cli("logs parabola --rank 1"))
    assert "rank 1 begins" in log
    newest = client.run("parabola").logs(rank=1, tail=2)
    assert [event.text for event in newest] == ["[rank1] rank 1 has saved", "completed"]
    assert "no rank 2; its last is 1" in cli("logs parabola --rank 2", 2)
    assert "worker steps compute network waiting" in cli("stats parabola")

    Path("copy").mkdir()
    Path("copy/model.safetensors").write_text("an earlier run's")
    assert cli("export parabola --out copy --overwrite") == "files: copy/files"
    assert not Path("copy/model.safetensors").exists()
    assert Path("copy/files/place.txt").read_text() == "1"
    with pytest.raises(rainband.StateError, match=r"among its own files.* rainband export"):
        client.run("parabola").state_dict()
    assert "rainband export" in cli(f"submit {write_model(tmp_path)} --weights run:parabola", 2)
    assert "decides its own length" in cli("resume parabola --epochs 2", 2)
    assert cli("delete parabola") == "parabola deleted"


def test_train_keeps_a_registered_scripts_files_without_being_given_a_folder(cli, client):
    cli(f"models add descent {SCRIPT} --torchrun -- --lr 0.5")
    assert "descent admin torchrun" in cli("models")
    assert "cannot set" in cli("submit descent --script", 2)
    result = rainband.train("descent", torchrun=True, progress=False)
    client.remove_model("descent")
    assert (result.out, result.is_torchrun) == (Path("runs/descent"), True)
    with pytest.raises(rainband.StateError, match="load them from runs/descent/files"):
        result.state_dict()
    del result
    assert Path("runs/descent/files/place.txt").read_text() == "0"


def test_a_sweep_ranks_by_what_the_script_logs(cli):
    space = "sweep: {goal: {metric: distance, direction: min}, space: {params.lr: [0.1, 0.25]}}"
    Path("sweep.yaml").write_text(f"torchrun: {SCRIPT}\nargs: --lr {{params.lr}}\n{space}")
    text = cli("sweep sweep.yaml --out search")
    assert "best: trial 2, distance 1: params.lr 0.25" in text
    assert Path("search/best/files/place.txt").read_text() == "1"
    assert load_spec("search/best/spec.yaml", {"workers": 2}).params == {"lr": 0.25}


@pytest.mark.long
@pytest.mark.parametrize(
    ("keys", "source", "words"),
    [
        ({"script": True}, "dist.init_process_group()", "run that with --torchrun"),
        ({"torchrun": True}, "dist.init_process_group('gloo')", "use --script in place of"),
    ],
)
def test_code_of_both_kinds_is_told_when_it_runs(client, tmp_path, keys, source, words):
    imports = "import torch.distributed as dist, rainband"
    (script := tmp_path / "both.py").write_text(f"{imports}\n{source}\nrainband.prepare(None)")
    assert words in ended(client.submit(script, **keys), "failed").failure.message


@pytest.mark.long
def test_a_backup_goes_on_from_the_scripts_files_and_costs_no_restart(client, tmp_path):
    (gate := tmp_path / "gate").write_text("4")
    arguments = "--steps", 5, "--every", 2, "--gate", gate
    run = submit(client, "recurrent.py", 1, *arguments, max_restarts=0)
    wait_for(lambda: (returned(run, tmp_path) / "snapshot/shared.pt").exists())
    client.backup(tmp_path / "copy")
    gate.write_text("5")
    with rainband.LocalCluster(1, 1, tmp_path / "copy") as other, other.client() as theirs:
        assert ended(copy := theirs.run(run.id)).starts == 2
        assert any(line.startswith("[rank0] resuming at step") for line in told(copy, "output"))


@pytest.mark.long
def test_ctrl_c_keeps_the_files_and_resume_goes_on_from_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = ["--gate", str(gate := tmp_path / "gate")]
    command = train_command(SCRIPT, "--torchrun", "--out", "out", "--", *arguments)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any("has saved" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert "--out out --resume -- --gate" in process.stderr.read()
    assert process.returncode == 130
    assert Path("out/files/place.txt").read_text() == "1"

    keys = {"torchrun": True, "args": arguments, "out": "out", "resume": True, "progress": False}
    with pytest.raises(rainband.SpecError, match="workers was 1 and is now 2"):
        rainband.train(SCRIPT, workers=2, **keys)
    gate.touch()
    assert rainband.train(SCRIPT, **keys).starts == 2
    assert Path("out/files/place.txt").read_text() == "0.0625"
