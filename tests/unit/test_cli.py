import subprocess
import sys
from pathlib import Path

import pytest

import rainband
from rainband import RunInfo, RunSpec
from rainband.calls.out_folder import Bookmark, OutFolder
from rainband.cli import main


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs `rainband train`, where starting any process is a failure."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAINBAND_ADDRESS", raising=False)
    monkeypatch.setattr(
        "rainband.hosting.supervisor.Child", lambda *_: pytest.fail("a process was started")
    )
    Path("model.py").write_text("def build_model(): ...\ndef train_data(): ...\n")

    def run(arguments):
        with pytest.raises(SystemExit) as exit_:
            main(["train", *arguments.split()])
        return exit_.value.code, *capsys.readouterr()

    return run


def start_run(address=None, **keys):
    spec = RunSpec(model=Path("model.py").resolve(), **keys)
    OutFolder(Path("a")).write_bookmark(Bookmark("abc", address, spec.to_dict(), ""))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere.py", "there is no file"),
        ("model.py --workers two", "--workers"),
        ("model.py --wrokers 2", "--workers"),
        ("model.py --mode elastic --alpha 1.5", "mode.alpha is 1.5"),
        ("model.py --set width", "KEY=VALUE"),
        ("model.py --weights start.pt", "start.pt"),
        ("model.py --address host:port", "'host:port' is not an address"),
        ("model.py --resume --overwrite", "choose one"),
        ("model.py --resume", "there is nothing to resume in runs/model"),
        ("model.py --out model.py", "cannot write model.py"),
    ],
)
def test_bad_usage_exits_with_2_and_leaves_no_run(run, arguments, message):
    status, stdout, stderr = run(arguments)
    assert (status, stdout) == (2, "")
    assert message in stderr
    assert not Path("runs/model").exists()


def test_a_finished_run_is_neither_overwritten_nor_resumed(run):
    OutFolder(Path("a")).write_summary(RunInfo(id="abc", name="a", state="completed"))
    assert "a already holds a run" in run("model.py --out a")[2]
    assert "the run in a is already complete" in run("model.py --out a --resume")[2]


def test_resume_names_the_keys_that_changed_and_not_defaults_spelt_out(run):
    start_run(workers=2, params={"net": {"width": 8}})
    status, _, stderr = run("model.py --out a --resume --epochs 1 --set params.net.width=9")
    assert status == 2
    assert "spec: params.net.width was 8 and is now 9; workers was 2 and is now 1. " in stderr


def test_resume_says_where_a_detached_run_is(run):
    start_run(address="coordinator:7470")
    assert "add --address coordinator:7470" in run("model.py --out a --resume")[2]


def test_flags_override_the_file_and_the_result_goes_to_stdout(run, monkeypatch):
    calls = []

    def train(submission, **options):
        calls.append((submission.spec, options["out"]))
        return RunInfo(id="abc", name="f", state="completed", steps=9, samples=576, seconds=2)

    monkeypatch.setattr(rainband, "train", train)
    Path("run.yaml").write_text("name: f\nmodel: model.py\nseed: 3\nworkers: 8\nmode: elastic")
    assert run("run.yaml --seed 0 --sync-freq 4 --lr 0.5 --set params.width=512") == (
        0,
        "f completed: 9 steps, 576 samples in 2.0 s (288 samples/s)\n",
        "",
    )
    [(spec, out)] = calls
    assert (spec.seed, spec.workers, spec.mode.sync_freq, spec.solver.lr) == (0, 8, 4, 0.5)
    assert (spec.params, out) == ({"width": 512}, Path("runs/f"))


def test_an_interrupt_prints_the_command_that_continues(run, monkeypatch):
    def train(spec, out, **_):
        OutFolder(out).write_bookmark(Bookmark("abc", None, {}, ""))
        raise KeyboardInterrupt("stopped at step 7")

    monkeypatch.setattr(rainband, "train", train)
    status, _, stderr = run("model.py --overwrite --set params.in=*.png")
    assert status == 130
    assert stderr.splitlines() == [
        "stopped at step 7",
        "continue with: rainband train model.py --set 'params.in=*.png' --out runs/model --resume",
    ]


def test_help_imports_nothing_heavy_and_the_sdk_no_torch():
    script = """
import sys, rainband, rainband.cli.app
rainband.cli.app.app(["train", "--help"], standalone_mode=False)
assert not {"grpc", "rainband.spec"} & sys.modules.keys()
with rainband.launch.progress.display(sys.stdout):
    assert "rich" not in sys.modules
for name in rainband.__all__:
    getattr(rainband, name)
assert callable(rainband.train) and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)
