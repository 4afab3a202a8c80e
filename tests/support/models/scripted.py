"""A script with its own optimizer and scheduler. Its lead writes a line for each step."""

import argparse

import torch
import torch.nn.functional as F
from classifier import build_model, make_samples
from steering import visit
from torch.utils.data import TensorDataset

import rainband

parser = argparse.ArgumentParser()
parser.add_argument("--samples", type=int)
parser.add_argument("--rate", type=float, default=0.01)
args = parser.parse_args()

torch.manual_seed(0)
model = build_model()
data = TensorDataset(*make_samples(args.samples, seed=1), torch.arange(args.samples))
held_out = TensorDataset(*make_samples(10, seed=2))
optimizer = torch.optim.Adam(model.parameters(), args.rate)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
seen = {"steps": 0}

keep = {"optimizer": optimizer, "scheduler": scheduler, "seen": seen}
run = rainband.prepare(model, data, held_out, keep=keep, batch_size=4, shuffle=False)
for step in run.steps():
    for inputs, labels, samples in step:
        if "folder" in run.params:
            visit(samples, run.params)
        step.backward(F.cross_entropy(model(inputs), labels))
    run.log(rate=optimizer.param_groups[0]["lr"], seen=seen["steps"])
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    seen["steps"] += 1
    if run.is_lead:
        with (run.files / "steps.txt").open("a") as log:
            print(step.index, file=log)

if run.is_lead:
    print(f"{run.name} has the id {run.id}")
    torch.save(model.state_dict(), run.files / "last.pt")
