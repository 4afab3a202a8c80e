"""A LightningModule's hooks and callbacks give Lightning's weights, or refuse the run."""

import re

import pytest

from rainband.errors import ModelError
from tests.frameworks.comparing import assert_trained_alike, points_of, train_here
from tests.frameworks.test_lightning import BASE, fit
from tests.support.commands import write_model

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

KEYS = {"workers": 2, "batch_size": 8, "max_steps": 10, "shuffle": False}
HEATED = """
    heat = 1.0
    def forward(self, inputs):
        return self.net(inputs) / self.heat
"""
VALIDATED = """
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]))
"""
GATHERING = """
    def on_train_epoch_start(self):
        self.losses = []
    def training_step(self, batch, batch_idx):
        self.losses.append(super().training_step(batch, batch_idx))
        return self.losses[-1]
"""
EVERYTHING = """
    def __init__(self):
        super().__init__()
        self.shape, self.history, self.ticks = Shape(), [], itertools.count()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)
    def forward(self, inputs):
        return self.shape(self.net(inputs * SCALE[0]))
    def on_train_epoch_start(self):
        self.losses = []
        self.net[0].requires_grad_(self.current_epoch != 1)
        self.shape.set_epoch(self.current_epoch)
    def training_step(self, batch, batch_idx):
        self.losses.append(super().training_step(batch, batch_idx))
        self.accuracy.update(self(batch[0]), batch[1])
        if self.global_step == 8 and (batch[0] == train_data()[0][0]).all(1).any():
            self.trainer.should_stop = True  # which only one worker sees
        return self.losses[-1]
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.shape.heat += outputs["loss"].item() / 4
        self.net[2].bias.data[0] += next(self.ticks) / 100
    def on_save_checkpoint(self, checkpoint):
        checkpoint["ticks"] = next(copy.copy(self.ticks))
    def on_load_checkpoint(self, checkpoint):
        self.ticks = itertools.count(checkpoint["ticks"])
    def on_train_epoch_end(self):
        self.history.append(torch.stack(self.losses).mean().item())
        self.log("train_accuracy", self.accuracy.compute())
        self.accuracy.reset()
    def on_validation_epoch_start(self):
        self.outputs = []
    def validation_step(self, batch, batch_idx):
        self.outputs.append(self(batch[0]))
    def on_validation_epoch_end(self):
        self.log("median", median := torch.cat(self.outputs).abs().median())
        SCALE[0] += median.item()

import itertools
SCALE = [1.0]
class Shape(nn.Module):
    heat = sharpness = 1.0
    def set_epoch(self, epoch): self.sharpness *= 1.5
    def forward(self, logits): return logits * self.sharpness / self.heat
"""
HONOURED = {
    "all at once": EVERYTHING,
    "a rate and weights at an epoch's ends": """
    def on_train_epoch_start(self):
        self.net[2].weight.data.mul_(0.5)
    def on_train_epoch_end(self):
        self.optimizers().param_groups[0]["lr"] *= 0.3
    def on_train_end(self):
        self.net[0].bias.data += self.current_epoch
""",
    "a stop in a hook": """
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.trainer.should_stop = outputs["loss"] < 0.45
""",
    "a stop at an epoch's start": """
    def on_train_epoch_start(self):
        self.trainer.should_stop = self.current_epoch == 2
""",
    "an evaluation's value at an epoch's end": HEATED
    + VALIDATED
    + """
    def on_train_epoch_end(self):
        self.heat = self.trainer.callback_metrics["val_loss"].item()
        self.logger.experiment.add_scalar("heat", self.heat) if self.logger else None
""",
    "a dataset that a hook changes": """
    def on_train_epoch_start(self):
        DATA.tensors = DATA.tensors[0] * 2, DATA.tensors[1]
DATA = train_data()
train_data = lambda: DATA
""",
    "callbacks": HEATED
    + """
    def validation_step(self, batch): self.log("stuck", 1.0)
    def optimizer_zero_grad(self, epoch, batch_idx, optimizer): optimizer.zero_grad()
    def configure_callbacks(self):
        return [Cool(), L.pytorch.callbacks.EarlyStopping("stuck", patience=1)]
class Cool(L.Callback):
    def on_train_epoch_end(self, trainer, module): module.heat *= 0.5
    def on_train_end(self, trainer, module): module.net[0].bias.data += module.heat
""",
}


@pytest.mark.parametrize("name", HONOURED)
def test_hooks_give_lightnings_weights(tmp_path, name):
    path = write_model(tmp_path, BASE + HONOURED[name])
    run, (before, after, trainer) = train_here(path, **KEYS), fit(path, validates=False)
    assert_trained_alike(run, before, after)
    assert run.steps == trainer.global_step


def test_hooks_are_right_on_several_workers_and_after_a_resume_within_an_epoch(train, tmp_path):
    path = write_model(tmp_path, BASE + EVERYTHING)
    run = train(path, **KEYS | {"max_steps": 6})
    run.resume(max_steps=10)
    result = run.wait(timeout=300)
    before, after, trainer = fit(path, validates=False)
    assert (result.state, result.steps, trainer.global_step) == ("stopped", 9, 9), result.failure
    assert_trained_alike(run, before, after)
    assert run.state_dict().keys() == after.keys()
    assert points_of(run, "eval")[8].keys() == {"median"}
    assert "newly built" not in str(list(run.watch()))


def test_one_worker_may_train_by_what_it_has_gathered(tmp_path):
    hook = "    def on_train_epoch_end(self): self.heat = sum(self.losses).item()"
    path = write_model(tmp_path, BASE + HEATED + GATHERING + hook)
    run = train_here(path, **KEYS | {"workers": 1, "batch_size": 16})
    assert_trained_alike(run, *fit(path)[:2])


@pytest.mark.parametrize(
    ("methods", "message", "name"),
    [
        (
            "    def optimizer_step(self, *_): ...",
            "cannot call Lit.optimizer_step",
            "optimizer_step",
        ),
        (
            "    def configure_callbacks(self): return L.pytorch.callbacks.EMAWeightAveraging()",
            "cannot call the callback",
            "EMAWeightAveraging",
        ),
        (
            "    def on_train_epoch_start(self): self.trainer.limit_train_batches = 2",
            "sets self.trainer.limit_train_batches",
            "trainer.limit_train_batches",
        ),
        (
            "    def on_train_epoch_end(self): print(len(self.trainer.callbacks))",
            "reads self.trainer.callbacks",
            "trainer.callbacks",
        ),
        (
            HEATED + GATHERING + "    def on_train_epoch_end(self): self.heat = len(self.losses)",
            "depends on model.heat, which is set by on_train_epoch_end from what one worker's",
            "on_train_epoch_end",
        ),
        (
            HEATED + "    def on_train_batch_end(self, _, batch, n): self.heat += len(batch[1])",
            "depends on model.heat",
            "on_train_batch_end",
        ),
        (
            GATHERING + "    def forward(self, inputs): return self.net(inputs) / HEAT\n"
            "    def on_train_epoch_end(self): globals().update(HEAT=len(self.losses))\nHEAT = 1",
            "depends on HEAT",
            "on_train_epoch_end",
        ),
        (
            GATHERING + "    def on_train_epoch_end(self):\n"
            "        self.optimizers().param_groups[0]['lr'] /= len(self.losses)",
            "on_train_epoch_end sets the optimizer's values from what one worker's",
            "on_train_epoch_end",
        ),
        (
            "    def on_train_epoch_end(self): self.net[1] = nn.ReLU()",
            "cannot be handed to a worker that joins",
            "on_train_epoch_end",
        ),
        (
            (
                "    pass\nclass Data(L.LightningDataModule):\n"
                "    def on_after_batch_transfer(self, batch, n): ..."
            ),
            "move it to the LightningModule",
            "Data.on_after_batch_transfer",
        ),
    ],
)
def test_a_refusal_gives_the_key_that_trains_without_it(tmp_path, methods, message, name):
    path = write_model(tmp_path, BASE + methods)
    with pytest.raises(ModelError, match=f"{message}.*{re.escape(f'`skip: [{name}]`')}"):
        train_here(path, **KEYS)
    run = train_here(path, **KEYS, skip=[name])
    assert_trained_alike(run, *fit(write_model(tmp_path, BASE + "    pass"))[:2])


def test_trying_whether_the_loss_is_a_sum_logs_and_gathers_nothing(train, tmp_path):
    methods = """
    def training_step(self, batch, batch_idx):
        self.log("size", float(len(batch[1])))
        self.sizes.append(len(batch[1]))
        return super().training_step(batch, batch_idx).sqrt()
    def on_train_epoch_start(self): self.sizes = []
    def on_train_epoch_end(self): self.log("seen", float(sum(self.sizes)))
"""
    path = write_model(tmp_path, BASE + methods)
    run = train(path, **KEYS | {"workers": 1, "batches_per_step": 2, "max_steps": 4})
    logged = points_of(run, "log")
    assert ([each["size"] for each in logged.values()], logged[4]["seen"]) == ([8] * 4, 64)


def test_a_skipped_name_must_match_something(tmp_path):
    path = write_model(tmp_path, BASE + "    def on_train_epoch_end(self): ...")
    with pytest.raises(ModelError, match=r"did you mean on_train_epoch_end\?"):
        train_here(path, skip=["on_epoch_end"])


def test_where_the_servers_step_a_hook_may_only_report(train, tmp_path):
    hook = """
    def on_train_epoch_end(self):
        self.log("mean", torch.stack(self.losses).mean())
        if self.current_epoch == 3:
            self.net[0].bias.data.zero_()
    def validation_step(self, batch): self.outputs.append(len(batch[1]))
    def on_validation_start(self): self.outputs = []
    def on_validation_epoch_end(self): self.log("seen", float(sum(self.outputs)))
"""
    path = write_model(tmp_path, BASE + GATHERING + hook)
    run = train(path, **KEYS, mode={"optimizer_on": "servers"})
    assert_trained_alike(run, *fit(path)[:2])
    assert points_of(run, "eval") == {step: {"seen": 64} for step in (4, 8, 10)}
    assert {4, 8} <= points_of(run, "log").keys()
    run.resume(max_steps=16)
    assert "on_train_epoch_end changes the model" in str(run.wait(timeout=300).failure)
