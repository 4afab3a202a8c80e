"""A Trainer's settings, callbacks and methods give its own weights, or refuse the run."""

import re
import runpy
from copy import deepcopy

import pytest
import torch

from rainband.errors import ModelError
from tests.frameworks.comparing import assert_trained_alike, train_here
from tests.support.commands import write_model

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

BASE = """
import pathlib
import transformers as T

X, Y = train_data().tensors
del train_data, eval_data, build_model

class Net(nn.Module):
    heat = 1.0
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(2, 4), nn.Linear(4, 2)
    def get_input_embeddings(self):
        return self.table
    def forward(self, x, labels):
        torch.manual_seed(0)  # for the same noise as in the Trainer's own loop
        logits = self.head(x + self.table((x[:, 1:2] > 0).long())[:, 0]) / self.heat
        return {"loss": nn.functional.cross_entropy(logits, labels)}

TRAIN = [{"x": x, "labels": y} for x, y in zip(X, Y)]
HELD = [{"x": x, "labels": y if n % 3 else 1 - y} for n, (x, y) in enumerate(zip(X, Y))]
Kind, ARGS, CALLBACKS = T.Trainer, {}, []
STEERED = dict(eval_strategy="steps", eval_steps=2, metric_for_best_model="loss", max_steps=40)

def build_trainer(params):
    torch.manual_seed(0)
    usual = dict(
        output_dir=pathlib.Path(__file__).parent / "theirs", learning_rate=0.1, max_steps=10,
        per_device_train_batch_size=params.get("size", 16), logging_steps=3, disable_tqdm=True,
    )
    args = T.TrainingArguments(**usual | ARGS)
    return Kind(Net(), args, train_dataset=TRAIN, eval_dataset=HELD, callbacks=CALLBACKS)
"""
CALLBACK = """
class Mine(T.TrainerCallback):
    steps = 0
    def on_train_begin(self, args, state, control, model, **_):
        model.table.requires_grad_(False)
    def on_epoch_begin(self, args, state, control, model, **_):
        model.heat *= 1 + state.epoch
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        model.head.bias.grad.zero_()
    def on_step_end(self, args, state, control, model, **_):
        self.steps += 1
        model.head.weight.data.clamp_(-self.steps / 10, self.steps / 10)
    def on_log(self, args, state, control, model, logs, **_):
        model.heat += logs.get("loss", 0) + logs.get("eval_loss", 0)
    def on_evaluate(self, args, state, control, metrics, **_):
        control.should_training_stop = state.global_step == 10
ARGS, CALLBACKS = STEERED | dict(eval_steps=5), [Mine()]
"""
EPOCHS = """
class Data(list):
    def set_epoch(self, epoch): self.epoch = epoch
    def __getitem__(self, n): return {"x": X[n] * (1 + getattr(self, "epoch", 0)), "labels": Y[n]}
TRAIN = Data(range(64))
"""
STOPPING = "ARGS, CALLBACKS = STEERED, [T.EarlyStoppingCallback(2)]\n"
HONOURED = {
    "a callback": CALLBACK,
    "NEFTune": "ARGS = dict(neftune_noise_alpha=5)",
    "set_epoch": EPOCHS,
    "early stopping": STOPPING,
    "the best model": STOPPING + "ARGS |= dict(load_best_model_at_end=True, save_steps=2)",
    "a short accumulation": """
del TRAIN[-3:]
ARGS = dict(dataloader_drop_last=True, gradient_accumulation_steps=2)
""",
    "its own inputs": """
class Kind(T.Trainer):
    def _prepare_input(self, data): return data | {"x": data["x"] * 3}
""",
}


def fit(path):
    with torch.random.fork_rng():
        trainer = runpy.run_path(str(path))["build_trainer"]({})
        before = deepcopy(trainer.model.state_dict())
        trainer.train()
    return before, trainer.model.state_dict(), trainer.state.global_step


@pytest.mark.parametrize("name", HONOURED)
def test_what_is_honoured_gives_the_trainers_weights(tmp_path, name):
    path = write_model(tmp_path, BASE + HONOURED[name])
    run, (before, after, steps) = train_here(path), fit(path)
    assert_trained_alike(run, before, after)
    assert run.steps == steps < 40


def test_a_callback_and_an_epoch_are_right_after_a_resume_within_it(train, tmp_path):
    changes = CALLBACK + EPOCHS + "ARGS |= dict(lr_scheduler_type='constant', eval_steps=2)"
    path = write_model(tmp_path, BASE + changes)
    run = train(path, workers=2, max_steps=6, params={"size": 8})
    run.resume(max_steps=40)
    assert run.wait(timeout=300).steps == 10
    assert_trained_alike(run, *fit(path)[:2])


@pytest.mark.parametrize(
    ("changes", "message", "name"),
    [
        ("ARGS = dict(resume_from_checkpoint='there')", "follow", "resume_from_checkpoint"),
        ("class Kind(T.Trainer):\n def _clip_grad_norm(self, _): ...", "call", "_clip_grad_norm"),
        (
            "class Mine(T.EarlyStoppingCallback): ...\nCALLBACKS = [Mine()]",
            "which is a EarlyStoppingCallback",
            "Mine",
        ),
        (
            (
                "class Mine(T.TrainerCallback):\n"
                " def on_step_end(self, args, *_, **__): args.max_grad_norm = 5\nCALLBACKS = [Mine]"
            ),
            "sets args.max_grad_norm",
            "Mine",
        ),
        (
            (
                "class Kind(T.Trainer):\n def training_step(self, model, *more):\n"
                "  super().training_step(model, *more)\n  halve(model)\n"
                "def halve(model): model.head.weight.grad /= 2"
            ),
            "training_step uses gradients",
            "training_step",
        ),
    ],
)
def test_a_refusal_gives_the_key_that_trains_without_it(tmp_path, changes, message, name):
    path = write_model(tmp_path, BASE + changes)
    with pytest.raises(ModelError, match=f"{message}.*{re.escape(f'`skip: [{name}]`')}"):
        train_here(path)
    run = train_here(path, skip=[name])
    assert_trained_alike(run, *fit(write_model(tmp_path, BASE))[:2])


def test_one_refusal_names_all_that_would_steer_the_run_otherwise(tmp_path):
    changes = "ARGS = STEERED | dict(eval_delay=4, load_best_model_at_end=True)"
    with pytest.raises(ModelError, match=r"`skip: \[eval_delay, save_steps\]`"):
        train_here(write_model(tmp_path, BASE + changes))
