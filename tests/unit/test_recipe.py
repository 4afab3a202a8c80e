"""What a run says of its recipe, and which recipes it refuses to pass over."""

from types import SimpleNamespace

import pytest
import torch

from rainband import RunSpec
from rainband.errors import ModelError
from rainband.job.plan import Plan
from rainband.trainer.code.model_file import ModelFile
from rainband.trainer.description import check_recipe, describe_recipe
from rainband.trainer.optim.solver import Solver
from tests.support.model_files import open_model

NO_EVAL = "del eval_data\n"
LOSS = "def compute_loss(model, batch): ...\n"
OPTIMIZER = "def build_optimizer(model): return torch.optim.AdamW(model.parameters())\n"


def with_methods(*names):
    methods = "".join(f"    def {name}(self): ...\n" for name in names)
    return f"class Net(nn.Linear):\n{methods}def build_model(): return Net(4, 2)\n"


LIT = with_methods("training_step", "configure_optimizers")


@pytest.fixture
def lines(tmp_path):
    def lines(changes="", **solver):
        file, spec = open_model(tmp_path, changes), RunSpec(model="model.py", solver=solver)
        model = file.required("build_model")()
        check_recipe(file, model)
        return describe_recipe(file, model, Solver(file, Plan(spec, 64), model), spec)

    return lines


@pytest.mark.parametrize(
    ("changes", "solver", "line"),
    [
        (
            "",
            {},
            (
                "loss: cross-entropy, by default; optimizer: Adam at rate 0.001, by default; "
                "schedule: none"
            ),
        ),
        (
            LOSS,
            {"type": "sgd", "lr": 0.5, "lr_policy": "cosine", "warmup_steps": 3},
            (
                "loss: from compute_loss; optimizer: SGD at rate 0.5, from the spec; "
                "schedule: cosine, from the spec, after the spec's warm-up to step 3"
            ),
        ),
        (
            (
                f"{OPTIMIZER}def train_loop(run): ...\n"
                "def build_scheduler(own): return torch.optim.lr_scheduler.StepLR(own, 1)"
            ),
            {},
            (
                "loss: from train_loop; optimizer: AdamW, from build_optimizer; "
                "schedule: StepLR, from build_scheduler"
            ),
        ),
    ],
)
def test_the_first_line_says_where_each_part_comes_from(lines, changes, solver, line):
    assert lines(changes, **solver) == [line]


@pytest.mark.parametrize(
    ("changes", "name", "way_out"),
    [
        (NO_EVAL + "def val_data(): return 'val_data'", "val_data", "eval_data()"),
        (
            NO_EVAL + "valid_data = train_data\n__all__ = ['valid_data']",
            "valid_data",
            "eval_data()",
        ),
        (NO_EVAL + "def evalData(params): ...", "evalData", "eval_data()"),
        ("def build_optimiser(model): ...", "build_optimiser", "build_optimizer(model)"),
        ("def configure_optimizers(model): ...", "configure_optimizers", "build_optimizer(model)"),
        ("def build_schedule(opt, total_steps): ...", "build_schedule", "build_scheduler("),
        ("def compute_metric(model, batch): ...", "compute_metric", "compute_metrics("),
        ("def comptue_loss(model, batch): ...", "comptue_loss", "compute_loss("),
        ("def collate_fn(samples): ...", "collate_fn", "collate(samples)"),
        ("def build_hook(): ...", "build_hook", "build_hooks()"),
        ("def build_samplers(data, epoch): ...", "build_samplers", "build_sampler(dataset, epoch)"),
        (LIT, "Net.training_step", "build_optimizer(model)"),
        (LIT + OPTIMIZER, "Net.training_step", "compute_loss(model, batch)"),
        (LIT + LOSS, "Net.configure_optimizers", "set solver.type"),
    ],
)
def test_a_recipe_that_would_be_passed_over_is_refused(lines, changes, name, way_out):
    with pytest.raises(ModelError, match=f"^model.py: {name} is never called") as caught:
        lines(changes)
    assert way_out in str(caught.value)


@pytest.mark.parametrize(
    "changes",
    [
        "def val_data(): ...",
        OPTIMIZER + "def configure_optimizers(model): ...",
        NO_EVAL
        + "def _val_data(): ...\ndef real_data(): ...\ndef compute_logits(model, batch): ...",
        "def collate_fn(samples): ...\ncollate = collate_fn",
        "def compute_metric(a, b): ...\ndef train_loop(run): log()\ndef log(): compute_metric",
        "def build_sampler(data): ...\nORDER = build_sampler(None)",
        "from torch.utils.data import Sampler, BatchSampler",
        LIT + LOSS + OPTIMIZER,
        LIT + "def train_loop(run): ...",
    ],
)
def test_a_helper_or_a_name_beside_the_right_one_passes_in_silence(lines, changes):
    assert lines(changes)[1:] == []


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        (NO_EVAL + "def test_data(): ...", "test_data"),
        (NO_EVAL + "def val_data(): ...\nif __name__ == '__main__': val_data()", "val_data"),
        (NO_EVAL + "from helpers import val_data", "val_data"),
        (NO_EVAL + "def valid_data(): ...", "valid_data"),
        ("def compute_metric(prediction): ...", "compute_metric"),
        ("def training_loop(model, loader): ...", "training_loop"),
        ("def get_optimizer(model): ...", "get_optimizer"),
        ("criterion = nn.MSELoss()", "criterion"),
        ("@torch.no_grad()\ndef compute_metric(model, batch): ...", "compute_metric"),
        (with_methods("configure_optimizers"), "Net.configure_optimizers"),
        (with_methods("training_step", "on_after_backward") + LOSS, "on_after_backward"),
    ],
)
def test_a_doubtful_name_gets_a_remark(lines, tmp_path, changes, name):
    (tmp_path / "helpers.py").write_text("def val_data(): ...")
    (tmp_path / "report.py").write_text("from model import valid_data")
    [remark] = lines(changes)[1:]
    assert name in remark


def test_a_solver_in_the_spec_may_replace_the_models_own(lines):
    first, remark = lines(LIT + LOSS, type="adam")
    assert "from the spec" in first
    assert "Net.configure_optimizers is never called" in remark


@pytest.mark.parametrize("keeps", [True, False])
def test_a_scripts_recipe_is_what_it_keeps(tmp_path, keeps):
    model, spec = torch.nn.Linear(4, 2), RunSpec(script="fit.py")
    optimizer = torch.optim.RMSprop(model.parameters())
    keep = {"own": optimizer, "rates": torch.optim.lr_scheduler.StepLR(optimizer, 1), "best": {}}
    members = SimpleNamespace(train_loop=print, keep=keep if keeps else None)
    file = ModelFile(tmp_path / "fit.py", {}, members)
    check_recipe(file, model)
    [line] = describe_recipe(file, model, Solver(file, Plan(spec, 64), model), spec)
    kept = "RMSprop, which the script keeps; schedule: StepLR"
    assert line.startswith(f"loss: the script's own; optimizer: {kept if keeps else 'Adam at'}")


def test_the_stubs_of_lightnings_base_class_are_no_recipe(lines):
    stubs = LIT + "Net.__module__ = 'lightning.pytorch.core.module'"
    assert lines(stubs)[1:] == []
