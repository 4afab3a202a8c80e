"""Runs a model file's `run.steps()` loop in plain PyTorch, on each step's global batch."""

import runpy
import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch

from tests.support.reference import MODELS, joined, unshuffled_steps


class PlainStep(list):
    def backward(self, loss):
        loss.backward()
        self.loss = loss.item()


def train_plainly(model_file, params):
    """Gives the state dict after one epoch that is not shuffled, with 3 batches to a step."""
    with patch.object(sys, "path", [str(MODELS), *sys.path]):
        file = runpy.run_path(str(MODELS / model_file))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model, data = file["build_model"](params), file["train_data"](params)
    steps = [PlainStep([data[list(joined(step))]]) for step in unshuffled_steps(len(data))]
    for index, step in enumerate(steps):
        step.index = index
    run = SimpleNamespace(model=model, params=params, keep=dict, steps=steps.copy)
    file["train_loop"](run)
    return model.state_dict()
