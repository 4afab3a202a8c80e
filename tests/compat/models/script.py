"""`exact.py` as a script. Its result depends on each thing that it keeps."""

import exact
from torch import optim

import rainband

model = exact.build_model({})
counter = optim.SGD([model.counts], lr=1)
optimizer = optim.SGD([model.position, model.table.weight], lr=0.25, momentum=0.5)
scheduler = optim.lr_scheduler.StepLR(optimizer, 6, 0.5)
seen = {"steps": 0}

run = rainband.prepare(
    model,
    exact.train_data(),
    exact.eval_data(),
    keep={"counter": counter, "optimizer": optimizer, "scheduler": scheduler, "seen": seen},
    compute_loss=exact.compute_loss,
    compute_metrics=exact.compute_metrics,
)
for step in run.steps():
    for batch in step:
        step.backward(exact.compute_loss(model, batch, {}))
    counter.step()
    optimizer.step()
    scheduler.step()
    model.zero_grad()
    seen["steps"] += 1
    if run.is_lead:
        with (run.files / "steps.txt").open("a") as log:
            print(seen["steps"], file=log)
