"""`witnessed_classifier.py` as a script. Its argument is the run's params, in JSON."""

import json
import sys

import torch
import witnessed_classifier as parts

import rainband

params = json.loads(sys.argv[1])
torch.manual_seed(0)
model = parts.build_model(params)
optimizer = parts.build_optimizer(model)
[witness] = parts.build_hooks(params)

run = rainband.prepare(model, parts.train_data(params), keep={"optimizer": optimizer})
for step in run.steps():
    for batch in step:
        witness.look(model)
        step.backward(*parts.compute_loss(model, batch, params))
    optimizer.step()
    optimizer.zero_grad()
    witness.look(model, has_batch=False)
