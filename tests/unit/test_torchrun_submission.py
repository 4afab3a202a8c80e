"""A torchrun script before it runs, and what is said about it, with no cluster."""

import re
from pathlib import Path

import pytest

from rainband import RunSpec, SpecError
from rainband.spec.run import TORCHRUN_KEYS
from rainband.spec.sweep import SweepSpec
from rainband.stats import RunStats, ServerStats, WorkerStats, bottleneck
from rainband_coordinator.console.compare import spec_differences
from rainband_coordinator.console.form import Form
from rainband_coordinator.decide.records import Progress, Run, State
from rainband_coordinator.decide.standings import Standings
from rainband_coordinator.decide.trials import Sweep, Trial
from tests.unit import test_script_submission

cli = test_script_submission.cli
DDP = "import torch.distributed as dist\ndist.init_process_group()"


@pytest.mark.parametrize(
    ("source", "sign"),
    [
        (f"{DDP}\nprint(vars(args))", "calls init_process_group"),
        ("from helpers import setup\nsetup()", "calls init_process_group"),
        ("import accelerate, rainband\naccelerate.Accelerator().prepare(m)", "uses Accelerate"),
        ("from transformers import Trainer\nTrainer().train()", "calls Trainer.train()"),
        ("import lightning as L\nL.Trainer().fit(m)", "calls Lightning's fit()"),
    ],
)
def test_a_script_for_torchrun_is_known_by_its_source(cli, source, sign):
    """Although its ported form, fit.py, lies beside it."""
    Path("work/theirs.py").write_text(source)
    Path("work/helpers.py").write_text(DDP)
    for flag, way_out in (("", "add --torchrun"), ("--script", "use --torchrun in place of")):
        status, text = cli(f"train work/theirs.py {flag}")
        assert (status, f"{sign}, so it is a script for torchrun; {way_out}" in text) == (2, True)
    assert cli("train work/theirs.py --torchrun --dry-run")[0] == 0


@pytest.mark.parametrize(
    ("source", "line", "message"),
    [
        ("import rainband as r\nr.prepare(m)", "train", "use --script in place of --torchrun"),
        ("def build_model(): ...", "train", "leave out --torchrun"),
        (DDP, "train --batch-size 64", "batch_size does not apply to a torchrun script"),
        (DDP, "train --epochs 2 --resume", "epochs does not apply to a torchrun script"),
        (DDP, "train --script", "script and torchrun are both given"),
        (DDP, "check", "with train in place of check"),
    ],
)
def test_a_mistake_is_told_before_anything_starts(cli, source, line, message):
    Path("work/fit.py").write_text(source)
    status, text = cli(f"{line} work/fit.py --torchrun")
    assert (status, message in text) == (2, True), text


def test_the_flag_changes_a_spec_files_kind_and_only_its_keys_are_shown(cli, tmp_path):
    Path("work/fit.py").write_text(DDP)
    Path("work/run.yaml").write_text("script: fit.py\nproject: .")
    status, text = cli("submit work/run.yaml --torchrun --dry-run")
    assert (status, RunSpec.from_yaml(text).torchrun) == (0, f"{tmp_path}/work/fit.py")
    assert set(re.findall(r"^(\w+):", text, re.MULTILINE)) <= TORCHRUN_KEYS


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"space": {"torchrun": ["a.py", "b.py"]}}, "all trials share"),
        ({"space": {"batch_size": [8, 16]}}, "batch_size does not apply"),
        ({"space": {"workers": [1, 3]}, "pool_size": 2}, "workers is 3; it must be at most"),
    ],
)
def test_a_sweep_that_could_not_run_is_refused(settings, message):
    with pytest.raises(SpecError, match=message):
        SweepSpec.from_dict({"torchrun": "fit.py", "sweep": settings}).candidates()


@pytest.mark.parametrize(
    ("loss", "note"),
    [
        (None, "no trial has logged anything, so none can be ranked; call"),
        (1.0, "they report loss; choose another goal, or call"),
    ],
)
def test_a_sweep_says_how_a_script_gives_its_goal(loss, note):
    settings = {"goal": "accuracy", "space": {"params.v": [1]}}
    spec = SweepSpec.from_dict({"torchrun": "fit.py", "sweep": settings})
    sweep = Sweep(id="s", name="s", spec_json=spec.to_json(), submitted_at=0)
    trial = Trial(number=1, state=State.COMPLETED, progress=Progress(steps=4, loss=loss))
    (said,) = Standings.rank(sweep, [trial]).notes
    assert said.endswith(f"{note} rainband.log(accuracy=...) in the script")


@pytest.mark.parametrize(
    ("activity", "size", "compression", "advice"),
    [
        ("network", 10**9, "none", "set compression to int8"),
        ("network", 10**9, "int8", "under no_sync"),
        ("network", 10, "none", "on round trips; raise the script's batch size"),
        ("waiting", 10, "none", "give the ranks equal work"),
    ],
)
def test_the_advice_of_stats_can_be_followed(activity, size, compression, advice):
    worker = WorkerStats("w", 10, compute_seconds=4, **{f"{activity}_seconds": 4})
    stats = RunStats((worker,), (ServerStats("s", 9, size),))
    spec = RunSpec(torchrun="fit.py", compression=compression).with_defaults()
    assert advice in bottleneck(stats, spec.to_dict())


def test_the_form_has_only_the_keys_that_apply():
    def keys_of(form):
        groups = [form.basics, *form.groups.values(), *form.modes.values()]
        return {field.key.partition(".")[0] for group in groups for field in group}

    spec = RunSpec(torchrun="fit.py", workers=2, shards=2, params={"lr": 0.1})
    form = Form(spec)
    assert {"args", "max_restarts", "params"} < keys_of(form) <= TORCHRUN_KEYS
    assert form.other == "shards=2"
    changes, problems = form.read({"workers": "3", "max_restarts": "0", "other": ""})
    expected = RunSpec(torchrun="fit.py", workers=3, max_restarts=0, params={"lr": 0.1})
    assert (spec.replace(changes), problems) == (expected, [])
    typed = {"other": "seed=0\ntorchrun=other.py"}
    assert len(form.place(form.read(typed)[1], typed)["other"]) == 2
    assert keys_of(Form(RunSpec(script="fit.py"))).isdisjoint({"torchrun", "max_restarts"})


def test_runs_are_compared_by_the_keys_that_apply():
    def run(**keys):
        spec = RunSpec(**keys).with_defaults()
        return Run(id="r", name="r", spec_json=spec.to_json(), submitted_at=0)

    two, three = run(torchrun="fit.py", workers=2), run(torchrun="fit.py", workers=3)
    assert list(spec_differences([two, three])) == ["workers"]
    other = run(model="model.py", workers=2, batch_size=8)
    assert set(spec_differences([two, other])) == {"model", "torchrun", "max_restarts"}
