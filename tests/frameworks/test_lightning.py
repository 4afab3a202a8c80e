"""A LightningModule trains as it does under Lightning's own Trainer."""

import runpy
from copy import deepcopy

import pytest
import torch

from rainband import RunSpec
from rainband.errors import ModelError
from rainband.trainer.data.batches import Batches
from rainband.trainer.setup import Setup
from tests.frameworks.comparing import assert_trained_alike, notices_of, points_of
from tests.support.commands import write_model
from tests.support.model_files import open_model

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

BASE = """
import copy
import lightning as L
import torchmetrics
from torch.optim.lr_scheduler import *
from torch.utils.data import DataLoader

class Base(L.LightningModule):
    def __init__(self, rate=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    def forward(self, inputs):
        return self.net(inputs)
    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])
    def adam(self):
        return torch.optim.Adam(self.net.parameters(), self.hparams.rate)
    def configure_optimizers(self):
        return self.adam()

def build_model(): return Lit()
class Lit(Base):
"""
SCHEDULED = """
    def training_step(self, batch, batch_idx):
        if self.global_step == 6:
            return None
        smoothing = torch.tensor(0.1 * self.current_epoch + 0.02 * batch_idx, device=self.device)
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1], label_smoothing=smoothing)
        self.log_dict({"loss": loss, "smoothing": smoothing}, prog_bar=True)
        return {"loss": loss}
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]))
    def configure_optimizers(self):
        adam, steps = self.adam(), self.trainer.estimated_stepping_batches
        each_step = {"scheduler": LinearLR(adam, 0.2, total_iters=steps), "interval": "step"}
        return [adam], [each_step | {"frequency": 3}, ExponentialLR(adam, 0.5)]
"""
HOOKED = """
    def setup(self, stage):
        self.average = copy.deepcopy(self.net).requires_grad_(False)
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * 2, batch[1]
    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        self.clip_gradients(optimizer, 0.01, "value")
    def on_train_batch_end(self, outputs, batch, batch_idx):
        with torch.no_grad():
            for mean, now in zip(self.average.parameters(), self.net.parameters()):
                mean.lerp_(now, 1 / self.global_step)
    def configure_optimizers(self):
        adam = self.adam()
        return {"optimizer": adam, "lr_scheduler": StepLR(adam, 1, 0.5)}
"""
FILES_LOSS = """
def compute_loss(model, batch): return model.training_step(batch, 0), len(batch[1])
"""
PLATEAU = """
    def validation_step(self, batch):
        self.log("stuck", 1.0)
    def configure_optimizers(self):
        adam = self.adam()
        plateau = ReduceLROnPlateau(adam, "max", factor=0.3, patience=0)
        return {"optimizer": adam, "lr_scheduler": {"scheduler": plateau, "monitor": "stuck"}}
"""
WARMED_PLATEAU = """
    def validation_step(self, batch):
        self.log("stuck", 1.0)
    def configure_optimizers(self):
        adam = self.adam()
        plateau = {"scheduler": ReduceLROnPlateau(adam, factor=0.3, patience=0), "monitor": "stuck"}
        return [adam], [{"scheduler": LinearLR(adam), "interval": "step"}, plateau]
"""
METRICS = """
    def __init__(self):
        super().__init__(0.002)
        kinds = {"f1": torchmetrics.F1Score("binary"), "recall": torchmetrics.Recall("binary")}
        self.both = torchmetrics.MetricCollection(kinds, prefix="val_")
        self.auc, self.mean = torchmetrics.AUROC("binary"), torchmetrics.MeanMetric()
    def validation_step(self, batch, batch_idx):
        chances = self(batch[0]).softmax(1)[:, 1]
        self.both.update(chances, batch[1])
        self.auc(chances, target=batch[1])
        self.mean(chances.max())
        self.log_dict(self.both)
        self.log("val_surest", self.mean)
"""
AT_THE_END = """
    def on_validation_epoch_end(self):
        self.log("val_auc", self.auc.compute())
        self.auc.reset()
"""


def fit(path, package="lightning", eval_batch_size=16, validates=True):
    """Ten steps of 16 samples. Gives the weights before and after, and the trainer."""
    file = runpy.run_path(str(path))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = file["build_model"]()
    model.setup("fit")
    before = deepcopy(model.state_dict())
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = __import__(package).Trainer(max_steps=10, num_sanity_val_steps=0, **quiet)
    loaders = [file["DataLoader"](file["train_data"](), size) for size in (16, eval_batch_size)]
    trainer.fit(model, *loaders)
    if validates and "validation_step" in vars(type(model)):
        trainer.validate(model, loaders[1], verbose=False)
    return before, model.state_dict(), trainer


@pytest.fixture
def on_two(train):
    return lambda path, **spec: train(
        path, workers=2, batch_size=8, max_steps=10, shuffle=False, **spec
    )


@pytest.mark.parametrize(
    ("package", "side"), [("lightning", "servers"), ("pytorch_lightning", "workers")]
)
def test_steps_schedules_and_logs_follow_lightnings(on_two, tmp_path, package, side):
    path = write_model(tmp_path, BASE.replace("lightning", package) + SCHEDULED)
    before, after, trainer = fit(path, package)
    run = on_two(path, mode={"optimizer_on": side})
    assert_trained_alike(run, before, after)
    loss = pytest.approx(trainer.callback_metrics["val_loss"].item(), abs=1e-5)
    assert points_of(run, "eval")[10] == {"loss": loss, "val_loss": loss}
    assert list(points_of(run, "eval")) == [4, 8, 10]
    assert points_of(run, "log")[10]["smoothing"] == pytest.approx(0.22)
    assert notices_of(run).splitlines()[1:] == [
        (
            "loss: from Lit.training_step; optimizer: Adam, from Lit.configure_optimizers; "
            "schedule: LinearLR every 3 steps and ExponentialLR every epoch, "
            "from Lit.configure_optimizers"
        )
    ]
    assert "newly built" not in str(list(run.watch()))


@pytest.mark.parametrize(
    ("methods", "side"),
    [
        pytest.param(HOOKED, "auto", id="hooks"),
        pytest.param(HOOKED + FILES_LOSS, "auto", id="hooks around compute_loss"),
        pytest.param(PLATEAU, "auto", id="plateau"),
        pytest.param(WARMED_PLATEAU, "auto", id="warmed plateau"),
        pytest.param(WARMED_PLATEAU, "servers", id="warmed plateau on the servers"),
    ],
)
def test_hooks_and_plateaus_follow_lightnings(on_two, tmp_path, methods, side):
    path = write_model(tmp_path, BASE + methods)
    run = on_two(path, mode={"optimizer_on": side})
    assert_trained_alike(run, *fit(path)[:2])


@pytest.mark.parametrize("hook", ["", AT_THE_END], ids=["shared", "with a hook"])
def test_torchmetrics_are_of_the_whole_set(on_two, tmp_path, hook):
    path = write_model(tmp_path, BASE + METRICS + hook)
    theirs = fit(path, eval_batch_size=8)[2].callback_metrics
    assert len(theirs) == 3 + bool(hook)
    expected = {name: value.item() for name, value in theirs.items()}
    assert points_of(on_two(path), "eval")[10] == pytest.approx(expected, abs=1e-5)


def test_early_stopping_follows_a_logged_value(train, tmp_path):
    path = write_model(tmp_path, BASE + PLATEAU)
    run = train(path, batch_size=16, epochs=50, early_stopping={"metric": "stuck", "patience": 2})
    assert run.wait().steps < 20


@pytest.fixture
def lines(tmp_path):
    def lines(methods, **keys):
        recipe = open_model(tmp_path, BASE + methods)
        batches = Batches(recipe, RunSpec(model="model.py", **keys))
        return Setup(recipe, batches, has_gpu=False).describe()

    return lines


def returning(expression):
    return f"    def configure_optimizers(self): a = self.adam(); return {expression}"


@pytest.mark.parametrize(
    ("expression", "schedule"),
    [
        ("[a]", "none"),
        ("(a,)", "none"),
        ("[a], []", "none"),
        ("{'optimizer': a}", "none"),
        ("[a], StepLR(a, 1)", "StepLR every epoch"),
        ("[{'optimizer': a, 'lr_scheduler': StepLR(a, 1)}]", "StepLR every epoch"),
        ("dict(optimizer=a, lr_scheduler=ReduceLROnPlateau(a), monitor='loss')", "ReduceLROnP"),
    ],
)
def test_each_form_of_configure_optimizers_is_read(lines, expression, schedule):
    [line] = lines(returning(expression))
    assert f"Adam, from Lit.configure_optimizers; schedule: {schedule}" in line


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ("    automatic_optimization = False", "manual optimization"),
        (returning("a, self.adam()"), "must return one optimizer"),
        (returning("None"), "must return one optimizer"),
        (returning("[a], [ReduceLROnPlateau(a)]"), "needs a monitor"),
        (returning("[a], [{'scheduler': StepLR(a, 1), 'interval': 'day'}]"), "the interval"),
    ],
)
def test_what_would_change_the_result_is_refused(lines, methods, message):
    with pytest.raises(ModelError, match=message):
        lines(methods)


def test_what_only_reports_or_is_no_part_of_a_fit_is_passed_over(lines):
    methods = """
    def test_step(self, batch): ...
    def train_dataloader(self): ...
    def configure_callbacks(self): return L.pytorch.callbacks.ModelCheckpoint()
    """
    assert lines(methods)[1:] == []


def test_the_files_own_functions_and_the_specs_optimizer_go_first(lines):
    own = "    automatic_optimization = False\ndef compute_loss(model, batch): ...\n"
    assert lines(own + "def build_optimizer(model): return model.adam()") == [
        "loss: from compute_loss; optimizer: Adam, from build_optimizer; schedule: none"
    ]
    first, remark = lines("    pass", solver={"type": "sgd"})
    assert "SGD at rate 0.001, from the spec" in first
    assert "takes the place of Lit.configure_optimizers" in remark
    with pytest.raises(ModelError, match=r"solver\.lr would have no effect"):
        lines("    pass", solver={"lr": 0.1})


def test_an_extended_run_follows_the_longer_schedule(train, tmp_path):
    cycle = """
    def configure_optimizers(self):
        adam = self.adam()
        cycle = OneCycleLR(adam, 0.1, self.trainer.estimated_stepping_batches)
        return [adam], [{"scheduler": cycle, "interval": "step"}]
"""
    model, keys = write_model(tmp_path, BASE + cycle), {"mode": {"optimizer_on": "workers"}}
    whole, run = (train(model, batch_size=8, epochs=epochs, **keys) for epochs in (2, 1))
    run.resume(epochs=2)
    assert run.wait(timeout=300).state == "completed"
    rates = [[p.values["lr"] for p in each.metrics() if p.kind == "train"] for each in (run, whole)]
    assert rates[0][8:] == pytest.approx(rates[1][8:])
