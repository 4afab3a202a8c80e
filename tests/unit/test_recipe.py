"""What a run says of its recipe, and which recipes it refuses to pass over."""

import pytest
import torch

from rainband import RunSpec
from rainband.errors import ModelError
from rainband.job.plan import Plan
from rainband.trainer.code.recipe import Recipe
from rainband.trainer.description import describe_recipe
from rainband.trainer.optim.solver import Solver
from tests.support.model_files import open_model

NO_EVAL = "del eval_data\n"
LOSS = "def compute_loss(model, batch): ...\n"
OPTIMIZER = "def build_optimizer(model): return torch.optim.AdamW(model.parameters())\n"


@pytest.fixture
def lines(tmp_path):
    def lines(changes="", **solver):
        recipe, spec = open_model(tmp_path, changes), RunSpec(model="model.py", solver=solver)
        model = recipe.build_model()
        return describe_recipe(recipe, model, Solver(recipe, Plan(spec, 64), model), spec)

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
        NO_EVAL + "def val_data(): ...\nif __name__ == '__main__': val_data()",
        "def collate_fn(samples): ...\nCHOSEN = globals()['collate_fn']",
        "from torch.utils.data import Sampler, BatchSampler",
    ],
)
def test_a_helper_or_a_name_beside_the_right_one_passes_in_silence(lines, changes):
    assert lines(changes)[1:] == []


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        (NO_EVAL + "def test_data(): ...", "test_data"),
        (NO_EVAL + "from helpers import val_data", "val_data"),
        (NO_EVAL + "def valid_data(): ...", "valid_data"),
        ("def compute_metric(prediction): ...", "compute_metric"),
        ("def training_loop(model, loader): ...", "training_loop"),
        ("def get_optimizer(model): ...", "get_optimizer"),
        ("criterion = nn.MSELoss()", "criterion"),
        ("@torch.no_grad()\ndef compute_metric(model, batch): ...", "compute_metric"),
    ],
)
def test_a_doubtful_name_gets_a_remark(lines, tmp_path, changes, name):
    (tmp_path / "helpers.py").write_text("def val_data(): ...")
    (tmp_path / "report.py").write_text("from model import valid_data")
    [remark] = lines(changes)[1:]
    assert name in remark


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        (
            "def build_sampler(data): ...\nORDER = build_sampler(None)",
            "build_sampler cannot be called as build_sampler(dataset, epoch)",
        ),
        ("def build_trainer(model): ...", "build_trainer cannot be called as build_trainer()"),
        ("def predict(inputs): ...", "predict cannot be called as predict(model, batch)"),
        ("score = 0.5", "score is a float; it must be a function, score(outputs)"),
        ("from torch import export", "export is a module; it must be a function"),
        ("def train_data():\n global collate\n collate = sum", "collate is set inside a function"),
    ],
)
def test_a_name_of_ours_for_something_else_is_refused_with_a_way_out(lines, changes, fault):
    with pytest.raises(ModelError, match=r"if it is not meant for the run, rename it$") as caught:
        lines(changes)
    assert str(caught.value).startswith(f"model.py: {fault}")


@pytest.mark.parametrize("keeps", [True, False])
def test_a_scripts_recipe_is_what_it_keeps(tmp_path, keeps):
    model, spec = torch.nn.Linear(4, 2), RunSpec(script="fit.py")
    optimizer = torch.optim.RMSprop(model.parameters())
    keep = {"own": optimizer, "rates": torch.optim.lr_scheduler.StepLR(optimizer, 1), "best": {}}
    recipe = Recipe(
        tmp_path / "fit.py", lambda: model, list, is_script=True, kept=keep if keeps else {}
    )
    [line] = describe_recipe(recipe, model, Solver(recipe, Plan(spec, 64), model), spec)
    kept = "RMSprop, which the script keeps; schedule: StepLR"
    assert line.startswith(f"loss: the script's own; optimizer: {kept if keeps else 'Adam at'}")
