"""Accelerate, with accumulation, clipping, dropout, `save_state` and `load_state`."""

from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from gate import wait_before
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EPOCHS, EVERY = 3, 5
accelerator = Accelerator(gradient_accumulation_steps=2)
set_seed(0)
inputs = torch.randn(384, 8)
loader = DataLoader(TensorDataset(inputs, (inputs.sum(1) > 0).long()), batch_size=8)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
assert accelerator.num_processes > 1
loader.base_dataloader.generator = torch.Generator()  # so that an epoch's start draws no number

step, per_epoch = 0, len(loader) // 2
if saved := sorted(Path().glob("state/step_*")):
    accelerator.load_state(saved[-1])
    step = int(saved[-1].name.removeprefix("step_"))
    print(f"resuming at step {step}")

for _ in range(step // per_epoch, EPOCHS):
    for batch, labels in accelerator.skip_first_batches(loader, 2 * (step % per_epoch)):
        wait_before(step)
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.cross_entropy(model(batch), labels))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        step += accelerator.sync_gradients
        if accelerator.sync_gradients and step % EVERY == 0:
            accelerator.save_state(f"state/step_{step:03}")

assert sum(len(accelerator.gather_for_metrics(labels)) for _, labels in loader) == len(inputs)
accelerator.wait_for_everyone()
accelerator.save(accelerator.unwrap_model(model).state_dict(), "weights0.pt")
accelerator.end_training()
