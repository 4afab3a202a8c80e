"""A script under plain `python`, and `rainband check`, which both train in one process."""

import runpy
import subprocess
import textwrap

import pytest
import torch

from rainband import ModelError, SpecError
from rainband.cli import main
from rainband.trainer.advice import advise
from tests.support.commands import SCRIPTS, write_model
from tests.support.scripts import DRAWING, as_a_trainer, write_script

PREPARE = 'run = rainband.prepare(model, data, keep={"optimizer": optimizer}, batch_size=8)\n'
BATCHES = """\
for step in run.steps():
    for inputs, labels in step:
"""
BACKWARD = "        step.backward(F.cross_entropy(model(inputs), labels))\n"
LOOP = f"{BATCHES}{BACKWARD}    optimizer.step()\n"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("atexit.register", lambda function, *_: function)
    with as_a_trainer():
        yield


@pytest.fixture
def python(tmp_path):
    return lambda code: runpy.run_path(str(write_script(tmp_path, code)), run_name="__main__")


@pytest.fixture
def check(capsys):
    def check(*words):
        with pytest.raises(SystemExit) as exit_:
            main(["check", *map(str, words)])
        return exit_.value.code, "".join(capsys.readouterr())

    return check


@pytest.mark.parametrize("keys", ["batch_size=24", "batch_size=8, workers=3"])
def test_the_same_global_batch_gives_the_weights_of_a_plain_loop(python, tmp_path, keys):
    plain = python("""
        for inputs, labels in [*torch.utils.data.DataLoader(data, 24)] * 2:
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    """)
    prepare = PREPARE.replace("batch_size=8", f"{keys}, epochs=2, shuffle=False")
    own = python(f"{prepare}{LOOP}assert run.is_lead\n(run.files / 'done').touch()")
    torch.testing.assert_close(own["model"].state_dict(), plain["model"].state_dict())
    assert (tmp_path / "runs/fit/files/done").exists()


def test_early_stopping_ends_with_the_best_weights(python, capsys):
    keys = "data, epochs=9, eval={'interval': 1}, early_stopping={'metric': 'n', 'patience': 2}"
    found = python(
        "weights, scores = [], iter([1, 3, 2, 2, 0])\n"
        "def predict(model, batch): return batch[1]\n"
        f"run = rainband.prepare(model, data, {keys}, keep={{'optimizer': optimizer}},\n"
        "    predict=predict, score=lambda labels: {'n': next(scores)})\n"
        f"{LOOP}    weights.append(model.weight.detach().clone())"
    )
    assert len(found["weights"]) == 4
    assert torch.equal(found["model"].weight, found["weights"][1])
    *_, why, result, final = capsys.readouterr().err.splitlines()
    assert why == "early stopping ended the run: n has not improved in 2 evaluations"
    assert ("weights of step 2," in result, final[:16]) == (True, "eval at step 2: ")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (f"{PREPARE}{BATCHES}        pass", r"step.backward\(loss\) must be called once for each"),
        (f"{PREPARE}{BATCHES}{BACKWARD}        break", "before the batches of step 0 had ended"),
        (f"{PREPARE}{BATCHES}{BACKWARD}        optimizer.step()", "step it after that inner loop"),
        (f"{PREPARE}run.keep(notes={{'log': open(__file__)}})", "which cannot be stored"),
        (f"{PREPARE}{LOOP}{LOOP}", "goes through all epochs at once"),
        (f"{PREPARE}for epoch in run.epochs(): pass", "before the steps of epoch 0 had ended"),
        (f"{PREPARE}run.evaluate()", "needs eval_data"),
        (f"{PREPARE}next(run.batches())", "would never step the optimizer that the loop keeps"),
        (PREPARE.replace("data,", "data, inputs,") + LOOP, "so pass that to rainband.prepare"),
        (f"{PREPARE}{BATCHES}{BACKWARD}    step.index % 2 and optimizer.step()", "cannot add up"),
        (
            f"{PREPARE}{BATCHES}{BACKWARD}        model(inputs).sum().backward()",
            "a backward pass after step.backward",
        ),
        ("rainband.prepare([model, model], data)", "put several networks into one nn.ModuleDict"),
        ("rainband.prepare(model, data, keep=[optimizer])", "keep must be a dict"),
        ("rainband.prepare(model, data, export=lambda: 1)", r"as export\(model, folder\)"),
    ],
)
def test_a_misuse_is_named(python, code, message):
    with pytest.raises(ModelError, match=message):
        python(code)


def test_a_loop_may_skip_a_step_and_stop_the_run(python):
    found = python(
        f"{PREPARE}for step in run.steps():\n"
        "    optimizer.zero_grad(set_to_none=False)\n"
        f"    for inputs, labels in step:\n{BACKWARD}"
        "    step.index % 2 and optimizer.step()\n"
        "    step.index == 4 and run.stop()"
    )
    assert found["optimizer"].state[found["model"].weight]["step"] == 2


@pytest.mark.parametrize(("leaving", "is_over"), [("break", True), ("1 / 0", False)])
def test_a_break_ends_the_training_at_once_and_an_exception_does_not(python, leaving, is_over):
    loop = textwrap.indent(f"{LOOP}    {leaving}\n", "    ")
    found = python(
        "import contextlib\nexported = []\n"
        + PREPARE.replace("8)", "8, export=lambda model, folder: exported.append(model))")
        + f"with contextlib.suppress(ZeroDivisionError):\n{loop}"
    )
    assert bool(found["exported"]) == is_over


def test_the_scripts_own_seed_decides_the_order(python):
    firsts = [
        python(f"torch.manual_seed({seed})\n{PREPARE}{LOOP}    run.stop()")["inputs"]
        for seed in (1, 1, 2)
    ]
    assert [torch.equal(firsts[0], other) for other in firsts[1:]] == [True, False]


def test_a_recurrent_model_can_be_pickled_afterwards(python, tmp_path):
    python(f"model.unused = nn.LSTM(2, 2)\n{PREPARE}{LOOP}torch.save(model, 'whole.pt')")
    assert (tmp_path / "whole.pt").exists()


def test_a_check_knows_which_schedulers_a_replica_refuses(check, tmp_path):
    kept = "run.keep(decay=torch.optim.lr_scheduler.StepLR(optimizer, 1))\n"
    status, text = check(
        write_script(tmp_path, PREPARE + kept + LOOP), "--script", "--mode=elastic"
    )
    assert status == 1
    assert "no: in a replica mode, the loop must step StepLR once at every step" in text


def test_a_misspelt_keyword_is_named(python):
    with pytest.raises(SpecError, match="did you mean epochs"):
        python("rainband.prepare(model, data, epoch=3)")


def test_a_check_reports_the_recipe_the_push_and_the_modes(check, tmp_path):
    own = "def build_optimizer(model):\n    return torch.optim.Adafactor(model.parameters())"
    status, text = check(write_model(tmp_path, own), "--batch-size", 8, "--steps", 2)
    assert status == 0
    lines = [" ".join(line.split()) for line in text.splitlines()]
    for start in (
        "loss: cross-entropy, by default; optimizer: Adafactor, from build_optimizer",
        "data: 64 samples, and 64 held out",
        "step 2: loss 0.",
        "eval at step 2: loss 0.",
        "a push: 40 bytes",
        "downpour no: the optimizer Adafactor cannot run on parameter servers",
        "elastic yes",
        "diloco yes",
        "10 Gbit/s synchronous: computing",
    ):
        assert any(line.startswith(start) for line in lines), (start, text)
    assert "step 3" not in text
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("code", "flags", "message"),
    [
        (
            (
                "def compute_loss(model, batch):\n"
                "    model.extra = nn.Parameter(torch.ones(1))\n"
                "    return model(batch[0]).mean()"
            ),
            [],
            "the parameter extra was added during training",
        ),
        ("def train_loop(run):\n    run.keep()", ["--mode", "downpour"], "servers cannot step"),
        ("def build_model():\n    return 1 / 0", [], 'File "model.py", line 15, in build_model'),
        (
            (
                "def predict(model, batch):\n    return model(batch[0]).mean()\n"
                "def score(outputs):\n    return {}"
            ),
            [],
            "tensors with a row for each sample",
        ),
        (
            "class Net(nn.Linear):\n    training_step = None\nbuild_model = lambda: Net(4, 2)",
            [],
            "Net is no LightningModule, so its training_step is never called",
        ),
        (
            (
                "class Net(nn.Linear):\n    training_step = configure_optimizers = None\n"
                "build_model = lambda: Net(4, 2)\n"
                "compute_loss = lambda model, batch: model(batch[0]).mean()"
            ),
            [],
            "so its configure_optimizers is never called",
        ),
        ("", ["--set", "early_stopping.metric=f1"], "the metrics are accuracy, loss"),
    ],
)
def test_a_check_fails_as_the_run_would(check, tmp_path, code, flags, message):
    status, text = check(write_model(tmp_path, code), *flags)
    assert status in (1, 2)
    assert message in text


@pytest.mark.long
def test_a_breakpoint_in_a_checked_script_reads_the_terminal(tmp_path):
    script = write_script(tmp_path, f"{PREPARE}{LOOP}    step.index == 1 and breakpoint()\n")
    command = [SCRIPTS / "rainband", "check", script, "--script"]
    typed = "p 1000 + step.index\ncontinue\n"
    done = subprocess.run(command, input=typed, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    assert "(Pdb) 1001" in done.stdout
    assert "a push: 40 bytes" in done.stdout


@pytest.mark.parametrize(
    ("rate", "modes", "advice"),
    [
        (1e10, ["diloco"], "synchronous: computing 93% of the time"),
        (1e9, ["diloco"], "synchronous with compression int8: computing 83% of the time"),
        (2e7, ["diloco"], "diloco with compression int8"),
        (1e8, [], "synchronous with compression int8: computing 33% of the time"),
    ],
)
def test_the_advice_follows_the_bytes(rate, modes, advice):
    assert advise(100_000_000, 1.0, rate, modes) == advice


SCHEDULED = """\
run = rainband.prepare(model, data, keep={{"optimizer": optimizer}}, batch_size=2)
run.keep(scheduler=(scheduler := torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 32)))
{loop}    if {when}: scheduler.step()
"""


@pytest.mark.parametrize(
    ("workers", "when", "is_refused"),
    [(4, True, True), (1, True, False), (4, "step.index == 0", False)],
)
def test_check_refuses_a_schedule_that_counts_batches(check, tmp_path, workers, when, is_refused):
    script = write_script(tmp_path, SCHEDULED.format(loop=LOOP, when=when))
    code, said = check(script, "--script", "--workers", workers)
    assert (bool(code), "sized by len(loader)" in said) == (is_refused, is_refused)


def test_a_script_with_no_dataset_needs_max_steps_and_is_told_of_no_samples(check, tmp_path):
    script = write_script(tmp_path, DRAWING)
    assert "no train_data has no epochs" in check(script, "--script")[1]
    code, said = check(script, "--script", "--max-steps", 5)
    assert not code
    assert "5 steps of 3 batches" in said
    assert "sample" not in said
