"""What `scripted.py` should come to, and scripts that run in the test's own process."""

import sys
import textwrap
from contextlib import contextmanager
from unittest import mock

import torch

from rainband.trainer.randomness.seeds import own_generators
from tests.support.reference import new_model, plain_loop, training_set, unshuffled_steps

_OPENING = """\
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import rainband

torch.manual_seed(0)
model = nn.Linear(4, 2)
inputs = torch.randn(64, 4)
data = TensorDataset(inputs, (inputs[:, 0] > 0).long())
optimizer = torch.optim.Adam(model.parameters(), 0.1)

"""

DRAWING = """\
run = rainband.prepare(model, keep={"optimizer": optimizer}, batches_per_step=3)
for step in run.steps():
    for number in step:
        x, y = data[torch.randint(64, (8,))]
        step.backward(F.cross_entropy(model(x), y) * [1, 2, 3][number])
    optimizer.step()
    optimizer.zero_grad()
"""
"""The rest of a script that has no dataset."""


def write_script(folder, rest):
    """`rest` follows lines that make `model`, `data` and `optimizer`."""
    path = folder / "fit.py"
    path.write_text(_OPENING + textwrap.dedent(rest))
    return path


@contextmanager
def as_a_trainer():
    """Puts back what a trainer changes in its process."""
    try:
        with mock.patch.multiple(sys, path=sys.path[:], argv=sys.argv[:]), torch.random.fork_rng():
            yield
    finally:
        own_generators.__init__()


def scripted_plainly(samples, workers, rate=0.01):
    model = new_model()
    optimizer = torch.optim.Adam(model.parameters(), rate)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]
    steps = unshuffled_steps(samples, workers)
    plain_loop(model, [optimizer], training_set(samples), steps, schedulers=schedulers)
    return model.state_dict()
