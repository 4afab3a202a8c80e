"""`rainband train` and `rainband.train`, as a user meets them."""

import contextlib
import json
import os
import pty
import re
import select
import shlex
import signal
import socket
import subprocess
import tempfile
import termios
import time
from pathlib import Path

import psutil
import pytest
import torch

import rainband
from rainband.cli import main
from tests.support.commands import load_trained, run_train, train_command, write_model
from tests.support.waiting import wait_for

# Training crawls for as long as the file exists, so that a test can catch it under way.
HELD_BACK = """
import os, time

def compute_loss(model, batch, params):
    if os.path.exists(params["brake"]):
        time.sleep(0.2)
    return nn.functional.cross_entropy(model(batch[0]), batch[1])
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def remote(cluster, client, monkeypatch):
    """The flags for the shared cluster. `client` pauses whatever a test leaves running."""
    monkeypatch.setenv("RAINBAND_TOKEN", cluster.token)
    return "--address", cluster.address


@pytest.fixture
def scratch(tmp_path_factory, monkeypatch):
    """The temporary folder of this process, and of all that it starts from now on."""
    folder = tmp_path_factory.mktemp("scratch")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    # PyTorch would make its own cache there.
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("torch")))
    return folder


@pytest.fixture
def brake(tmp_path):
    path = tmp_path / "brake"
    path.touch()
    write_model(tmp_path, HELD_BACK)
    return path


def long_run(brake):
    """200 steps and 1,600 samples."""
    recipe = "model.py --out out --workers 2 --batch-size 4 --epochs 25"
    return *recipe.split(), "--set", f"params.brake={brake}"


@contextlib.contextmanager
def started(*arguments, stderr):
    """In a process group of its own, as a shell would start it."""
    with subprocess.Popen(
        train_command(*arguments), stdout=subprocess.PIPE, stderr=stderr, text=True, process_group=0
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def interrupt_under_way(*arguments):
    """Presses Ctrl-C once a step is done. Gives the last two lines, and the command's children."""
    log = Path("stderr.txt")
    with log.open("w") as file, started(*arguments, stderr=file) as process:
        wait_for(lambda: re.search(r"(?m)^step \d+/", log.read_text()) or process.poll())
        assert process.poll() is None, log.read_text()
        children = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        assert (process.communicate(timeout=60)[0], process.returncode) == ("", 130)
    assert "Traceback" not in log.read_text()
    return log.read_text().splitlines()[-2:], children


def follow(advice):
    assert advice.startswith("continue with: rainband train ")
    return run_train(*shlex.split(advice)[4:])


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def summary(*keys, out="out"):
    written = json.loads(Path(out, "summary.json").read_text())
    return tuple(written[key] for key in keys)


def test_the_out_folder_and_the_two_streams(remote, tmp_path):
    model_file = write_model(tmp_path, "print('imported')")
    Path("run.yaml").write_text("model: model.py\nname: first\nepochs: 9\neval: {interval: 8}")
    recipe = "--workers 2 --batch-size 8 --epochs 5 --lr 0.1"
    done = run_train("run.yaml", *remote, *recipe.split())
    assert done.returncode == 0, done.stderr
    assert re.fullmatch(
        r"first completed: 20 steps, 320 samples in .* samples/s\)\n"
        r"eval: loss \S+, accuracy \S+\n"
        r"model: runs/first/model.safetensors\n",
        done.stdout,
    )
    assert re.search(r"(?m)^\[worker-\d\] imported$", done.stderr)
    assert re.search(r"(?m)^step 20/20, loss ", done.stderr)
    assert (
        "20 steps of 2 × 8 samples; synchronous, with the optimizer on the servers" in done.stderr
    )
    assert "\x1b" not in done.stderr

    out = Path("runs/first")
    results = {"metrics.jsonl", "model.safetensors", "summary.json"}
    assert {p.name for p in out.iterdir()} == {*results, ".rainband"}
    assert summary("state", "steps", "samples", "skipped", out=out) == ("completed", 20, 320, 0)
    seconds, speed, scores, spec = summary("seconds", "samples_per_second", "eval", "spec", out=out)
    assert speed == pytest.approx(320 / seconds)
    assert (spec["epochs"], spec["seed"], spec["solver"]["type"]) == (5, 0, "adam")

    inputs = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
    logits, labels = load_trained(model_file, out)(inputs), (inputs[:, 0] > 0).long()
    loss = torch.nn.functional.cross_entropy(logits, labels).item()
    accuracy = (logits.argmax(1) == labels).double().mean().item()
    assert scores == pytest.approx({"loss": loss, "accuracy": accuracy}, rel=1e-5)
    assert accuracy > 0.9

    points = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert points[-1]["step"] == 20
    assert {point["kind"] for point in points} == {"train", "eval"}
    assert [point["values"] for point in points if point["kind"] == "eval"][-1] == scores

    before = (out / "model.safetensors").read_bytes()
    again = run_train("run.yaml", *remote, "--out", out)
    assert (again.returncode, again.stdout) == (2, "")
    assert "already holds a run" in again.stderr
    assert (out / "model.safetensors").read_bytes() == before


def test_neighbouring_modules_and_packages_travel(remote, tmp_path):
    Path("nets/heads").mkdir(parents=True)
    Path("sizes.py").write_text("CLASSES = 3")
    Path("nets/__init__.py").write_text("from .heads.linear import head")
    Path("nets/heads/__init__.py").touch()
    Path("nets/heads/linear.py").write_text(
        "import sizes, torch\ndef head(): return torch.nn.Linear(4, sizes.CLASSES)"
    )
    changes = f"""
        import nets
        assert not nets.__file__.startswith({str(tmp_path)!r})
        build_model = nets.head
    """
    result = rainband.train(write_model(tmp_path, changes), address=remote[1], progress=False)
    assert result.state_dict()["weight"].shape == (3, 4)


def test_a_failed_run_exits_with_1_and_shows_the_users_traceback(remote, tmp_path):
    write_model(tmp_path, "def build_model(): raise ValueError('too wide')")
    done = run_train("model.py", *remote, "--out", "out")
    assert (done.returncode, done.stdout) == (1, "")
    assert re.search(r"(?m)^rainband: run \S+ failed on worker-\d: ValueError: too", done.stderr)
    assert re.findall(r'File "(.*)"', done.stderr) == ["model.py"]
    assert summary("state") == ("failed",)
    assert not Path("out/model.safetensors").exists()


def test_a_wrong_token_is_one_line(remote, tmp_path, monkeypatch):
    monkeypatch.setenv("RAINBAND_TOKEN", "not-the-token-of-this-cluster")
    done = run_train(write_model(tmp_path), *remote)
    assert (done.returncode, done.stdout) == (1, "")
    assert re.fullmatch(r"rainband: .*set RAINBAND_TOKEN.*\n", done.stderr)


@pytest.mark.parametrize("listening", [False, True], ids=["refusing", "silent"])
@pytest.mark.long
def test_an_unreachable_coordinator_is_one_line_within_ten_seconds(tmp_path, capfd, listening):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listening:
            port.listen()
        address = f"127.0.0.1:{port.getsockname()[1]}"
        start = time.monotonic()
        with pytest.raises(SystemExit) as exit_:
            main(["train", str(write_model(tmp_path)), "--address", address, "--out", "out"])
        assert time.monotonic() - start < 10
    stdout, stderr = capfd.readouterr()
    assert (exit_.value.code, stdout) == (1, "")
    assert re.fullmatch(f"rainband: cannot reach the coordinator at {address}: .*\n", stderr)
    assert not Path("out").exists()


def test_a_terminal_gets_a_bar_with_loss_speed_and_time_left(remote, brake, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    shown = bytearray()

    def shows(pattern):
        while select.select([screen], [], [], 0)[0]:
            shown.extend(os.read(screen, 65536))
        return re.search(pattern, shown.decode(errors="replace"))

    try:
        with started(*long_run(brake), *remote, stderr=terminal) as process:
            wait_for(lambda: shows(r"━.*\d+/200  loss \S+  [\d,]+ samples/s  .* left"))
            brake.unlink()
            wait_for(lambda: shows("200/200") and process.poll() is not None)
            assert process.returncode == 0
            assert "completed: 200 steps" in process.stdout.read()
        assert shows("eval at step 200: loss")
        assert not shows(r"step \d+/200|completed:")
        assert shown.rfind(b"\x1b[?25h") > shown.rfind(b"\x1b[?25l"), "the cursor stays hidden"
    finally:
        os.close(screen)
        os.close(terminal)


def test_ctrl_c_detaches_from_a_cluster_and_resume_attaches_again(remote, client, brake):
    (report, advice), _ = interrupt_under_way(*long_run(brake), *remote)
    assert report.startswith("detached; ")
    assert client.run(report.split()[-1]).info().state == "running"
    brake.unlink()
    done = follow(advice)
    assert done.returncode == 0, done.stderr
    assert summary("id", "state", "steps") == (report.split()[-1], "completed", 200)


@pytest.mark.long
def test_ctrl_c_saves_an_embedded_run_leaves_nothing_and_resume_finishes_it(brake, scratch):
    (report, advice), children = interrupt_under_way(*long_run(brake))
    assert len(children) >= 4
    assert not [child for child in children if is_alive(child)]
    assert not list(scratch.iterdir())
    state, steps = summary("state", "steps")
    assert (state, report) == ("stopped", f"stopped at step {steps}; saved in out")
    assert 0 < steps < 200
    halfway = load_trained("model.py", Path("out"))

    brake.unlink()
    done = follow(advice)
    assert done.returncode == 0, done.stderr
    assert f" from step {steps}\n" in done.stderr
    assert summary("state", "steps", "samples") == ("completed", 200, 1600)
    assert not torch.equal(load_trained("model.py", Path("out")).weight, halfway.weight)
    assert len(list(Path("out").iterdir())) == 4
    assert not list(scratch.iterdir())


@pytest.mark.long
def test_the_function_trains_on_data_in_the_working_directory(tmp_path, scratch, capfd):
    Path("code").mkdir()
    Path("data").mkdir()
    torch.save((torch.ones(10, 4), torch.ones(10, dtype=torch.long)), "data/train.pt")
    changes = "def train_data(): return TensorDataset(*torch.load('./data/train.pt'))"
    model_file = write_model(tmp_path / "code", changes)
    before, events = set(psutil.Process().children()), []

    result = rainband.train("code/model.py", mode="elastic", out="out", progress=events.append)

    assert (result.state, result.samples, result.out) == ("completed", 10, Path("out"))
    torch.testing.assert_close(
        result.state_dict(), dict(load_trained(model_file, result.out).state_dict())
    )
    assert events[-1].run.state == "completed"
    assert capfd.readouterr() == ("", "")
    assert set(psutil.Process().children()) <= before
    assert not list(scratch.iterdir())
