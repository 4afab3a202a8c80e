"""The transformers Trainer, with callbacks, evaluations, and checkpoints that it rotates."""

from pathlib import Path

import torch
from gate import wait_before
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint


class Shrink(TrainerCallback):
    """It changes the weights, so the result shows whether it was called."""

    def on_step_begin(self, args, state, control, **_):
        wait_before(state.global_step)

    def on_step_end(self, args, state, control, model, **_):
        with torch.no_grad():
            model.transformer.ln_f.weight.mul_(0.99)


class StopEarly(TrainerCallback):
    def on_evaluate(self, args, state, control, model, **_):
        control.should_training_stop = state.global_step >= 25
        if control.should_training_stop and state.is_world_process_zero:
            torch.save(model.state_dict(), "weights0.pt")


set_seed(0)
texts = (torch.randint(20, (120, 1)) + 3 * torch.arange(8)) % 20
data = [{"input_ids": text, "labels": text} for text in texts]
sizes = {"vocab_size": 20, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
arguments = TrainingArguments(
    "out",
    max_steps=40,
    per_device_train_batch_size=4,
    optim="sgd",
    learning_rate=0.05,
    eval_strategy="steps",
    eval_steps=5,
    save_steps=5,
    load_best_model_at_end=True,
    greater_is_better=True,  # so that the best is an early one
    save_total_limit=2,
    report_to="none",
    disable_tqdm=True,
)
assert arguments.world_size > 1
trainer = Trainer(
    model, arguments, train_dataset=data, eval_dataset=data[:13], callbacks=[Shrink, StopEarly]
)
if last := get_last_checkpoint("out") if Path("out").exists() else None:
    print(f"resuming at step {last.rpartition('-')[2]}")
trainer.train(resume_from_checkpoint=last)
torch.save(model.state_dict(), f"best{arguments.process_index}.pt")
