"""A script on its way to a cluster: flags, checks, dry runs, sweeps and the console's form."""

import shlex
from pathlib import Path

import pytest

import rainband
from rainband import RunSpec, SpecError
from rainband.cli import main
from rainband.cli.train import resume_command
from rainband.spec import load_spec
from rainband.spec.sweep import SweepSpec, make_sweep
from rainband_coordinator.console.form import Form

SCRIPT = "import rainband\nrun = rainband.prepare(model, data)\n"


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "rainband.hosting.supervisor.Child", lambda *_: pytest.fail("a process was started")
    )
    Path("work").mkdir()
    Path("work/fit.py").write_text(SCRIPT)
    Path("work/run.yaml").write_text("script: fit.py\nargs: --width 8\nproject: .\nseed: 0")

    def cli(line):
        with pytest.raises(SystemExit) as exit_:
            main(shlex.split(line))
        return exit_.value.code, "".join(capsys.readouterr())

    return cli


@pytest.mark.parametrize("verb", ["train", "submit"])
def test_a_dry_run_prints_a_spec_file_and_the_files_and_writes_nothing(cli, tmp_path, verb):
    Path("work/.env").touch()
    before = set(tmp_path.rglob("*"))
    status, text = cli(f"{verb} work/run.yaml --dry-run -- --lr 'a b' -- --resume")
    spec = RunSpec.from_yaml(text)
    assert (status, set(tmp_path.rglob("*"))) == (0, before)
    assert (spec.script, spec.project.root) == (f"{tmp_path}/work/fit.py", f"{tmp_path}/work")
    assert spec.args == ["--lr", "a b", "--", "--resume"]
    filled = spec.over({"seed": 5, "batch_size": 8})
    assert (filled.seed, filled.batch_size) == (0, 8)
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert {"# fit.py 52 bytes", "# total: 2 files 101 bytes", "# .env hidden"} <= set(lines)


@pytest.mark.parametrize(
    ("source", "line", "message"),
    [
        (SCRIPT, "work/fit.py", "so it is a script; add --script"),
        ("from rainband import prepare\nexec('')", "work/fit.py", "add --script"),
        ("print(1)", "work/fit.py --script", "never calls rainband.prepare"),
        ("def build_model(): ...", "work/run.yaml", "leave out --script"),
        (SCRIPT + "def (", "work/fit.py --script", "fit.py, line 3"),
        (SCRIPT, "work/run.yaml stray", "a script's go after --"),
        (SCRIPT, "work/run.yaml --set requires=torch<2", "which this Python lacks"),
        (SCRIPT, "digits", "if it is a registered model, add --address"),
    ],
)
def test_a_mistake_is_told_before_anything_starts(cli, source, line, message):
    Path("work/fit.py").write_text(source)
    status, text = cli(f"train {line}")
    assert (status, message in text) == (2, True), text


@pytest.mark.parametrize(
    ("files", "flags"),
    [
        ({"fit.py": "import setup", "setup.py": SCRIPT}, "--script"),
        ({"fit.py": "def build_trainer(): ..."}, ""),
    ],
)
def test_other_shapes_of_code_pass(cli, files, flags):
    for name, text in files.items():
        Path("work", name).write_text(text)
    assert cli(f"train work/fit.py --dry-run {flags}")[0] == 0


def test_script_true_turns_any_sources_model_into_a_script(cli, tmp_path):
    Path("work/model.yaml").write_text("model: fit.py")
    expected = RunSpec(script=tmp_path / "work/fit.py", args=["-n", "3"])
    for source in ("work/fit.py", "work/model.yaml"):
        assert load_spec(source, {"script": True, "args": ["-n", 3]}) == expected
    with pytest.raises(SpecError, match="requires torch<2"):
        rainband.train(RunSpec(model="work/fit.py"), script=True, requires="torch<2")


def test_the_command_to_resume_ends_with_the_scripts_arguments():
    theirs = ["--overwrite", "--", "a b"]
    command = resume_command(["train", "f.py", "--overwrite", "--", *theirs], Path("out"), theirs)
    assert command == "rainband train f.py --out out --resume -- --overwrite -- 'a b'"


def test_a_sweep_varies_a_script_and_leaves_it_the_keys_that_nobody_set(cli, tmp_path):
    space = "sweep: {space: {params.n: [1, 2], batch_size: [64]}}"
    Path("work/sweep.yaml").write_text(f"model: fit.py\nproject: .\n{space}")
    keys = {"script": True, "args": "-n {params.n}"}
    sweep = SweepSpec.from_json(make_sweep("work/sweep.yaml", keys).to_json())
    trial = sweep.candidates()[1].spec.over({"batch_size": 8, "seed": 5})
    assert (trial.script, trial.project.root) == (f"{tmp_path}/work/fit.py", f"{tmp_path}/work")
    assert (trial.params, trial.batch_size, trial.seed) == ({"n": 2}, 64, 5)
    assert not trial.checkpoint.resumable
    assert make_sweep(sweep, {"checkpoint.resumable": True}).first_trial().checkpoint.resumable
    for key in ("script", "project", "project.include"):
        with pytest.raises(SpecError, match="all trials share"):
            make_sweep(sweep, {f"sweep.space.{key}": ["a", "b"]})


def test_the_form_sets_only_what_is_filled_in():
    spec = RunSpec(script="fit.py", args=["a b"], seed=0, workers=2)
    form = Form(spec)
    fields = [*form.basics, *(field for group in form.groups.values() for field in group)]
    shown = {field.name: field.initial for field in fields}
    assert {name: text for name, text in shown.items() if text} == {
        "args": "'a b'",
        "seed": "0",
        "workers": "2",
    }
    assert form.read(shown | {"mode.type": ""}) == ({}, [])
    typed = {"batch_size": "64", "seed": "", "args": "'c d' 010", "mode.type": "synchronous"}
    code = {"batch_size": 8, "seed": 5, "workers": 4, "mode": "downpour"}
    run = spec.replace(form.read(shown | typed)[0]).over(code)
    assert (run.batch_size, run.seed, run.workers, run.args) == (64, 5, 2, ["c d", "010"])
    assert run.mode.type == "synchronous"
    assert spec.over(code).mode.type == "downpour"
