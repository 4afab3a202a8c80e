"""What a hook changes between two steps is there after a resume, without `run.keep`."""

import runpy

import pytest
import torch

from tests.support.commands import write_model

HOOKED = """
import rainband

SCALE = 1.0

def build_model():
    torch.manual_seed(0)
    model = nn.Linear(4, 2)
    model.heat = 1.0
    return model

def compute_loss(model, batch):
    return nn.functional.cross_entropy(model(batch[0] * SCALE) / model.heat, batch[1])

def build_optimizer(model):
    return torch.optim.SGD(model.parameters(), 0.5)

def counter(count=0):
    def tick():
        nonlocal count
        return (count := count + 1)
    return tick

class Anneal(rainband.Hook):
    def __init__(self):
        self.tick, self.evaluated, self.batches, self.shape = counter(), [], 0, None
    def after_batch(self, batch, model):
        self.batches += 1
    def after_step(self, model):
        global SCALE
        self.shape = self.shape or (lambda heat: heat * 0.9)  # which each worker makes itself
        model.heat, steps = self.shape(model.heat), self.tick()
        if steps == 5:  # a call that is not looked at
            SCALE = 2.0
        self.run.log(steps=steps, evaluated=sum(self.evaluated), batches=self.batches)
    def after_eval(self, metrics, step):
        self.evaluated += [step] if step % 4 == 0 else []

def build_hooks():
    return [Anneal()]
"""
OWN_LOOP = """
def train_loop(run):
    for batch in run.batches():
        (loss := compute_loss(run.model, batch)).backward()
        run.step(loss)
"""


def train_plainly(path, steps):
    file = runpy.run_path(str(path))
    model, data = file["build_model"](), file["train_data"]()
    optimizer = file["build_optimizer"](model)
    for step in range(steps):
        inputs, labels = data[step % 4 * 16 : step % 4 * 16 + 16]
        file["compute_loss"](model, (inputs * (2 if step >= 5 else 1), labels)).backward()
        optimizer.step()
        optimizer.zero_grad()
        model.heat *= 0.9
    return model.state_dict()


@pytest.mark.parametrize(
    ("loop", "keys"),
    [
        ("", {"workers": 2, "batch_size": 8}),
        pytest.param(OWN_LOOP, {"workers": 2, "batch_size": 8}, marks=pytest.mark.long),
        ("", {"workers": 1, "batch_size": 16, "mode": "averaging"}),
    ],
    ids=["together", "with a train_loop", "in a replica"],
)
def test_a_hooks_variables_outlast_a_resume(train, tmp_path, loop, keys):
    path = write_model(tmp_path, HOOKED + loop)
    run = train(path, max_steps=6, shuffle=False, eval={"interval": 4}, **keys)
    run.resume(max_steps=8)
    result = run.wait(timeout=90)
    assert result.state == "completed", result.failure
    torch.testing.assert_close(run.state_dict(), train_plainly(path, 8))
    last = [point.values for point in run.metrics() if point.kind == "log"][-1]
    assert last["steps"] == 8
    assert last["batches"] <= 4  # a worker's own count has started again
    if "mode" not in keys:  # a replica hears of an evaluation at no fixed step
        assert last["evaluated"] == 4
