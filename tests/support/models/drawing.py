"""Weights that add up random draws, each row from a generator that the code made for itself.

With plain SGD each weight ends as what was drawn for its sample, times its entry in `multiples`.
`places` shows likewise where each sample's name stood in a set, on the worker that computed it.
"""

import os
import random
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import Subset

SAMPLES = 24
NAMES = [f"name {number}" for number in range(SAMPLES)]
PLACES = {name: place for place, name in enumerate(set(NAMES))}
_global = random.Random(1)


class Noise:
    def __init__(self):
        self.rng = np.random.default_rng(2)

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return index, self.rng.random(), PLACES[NAMES[index]]


class Sums(nn.Module):
    def __init__(self):
        super().__init__()
        self.draws = nn.Parameter(torch.zeros(3, SAMPLES))
        self.places = nn.Parameter(torch.zeros(SAMPLES))
        self.multiples = nn.Parameter(torch.zeros(SAMPLES))
        self.generator = torch.Generator().manual_seed(3)


def build_model():
    return Sums()


def train_data():
    return Subset(Noise(), range(SAMPLES))


def compute_loss(model, batch, params):
    samples, loaded, places = batch
    _gather(Path(params["folder"]), params["trainers"])
    of_global = torch.tensor([_global.random() for _ in samples])
    of_model = torch.rand(len(samples), generator=model.generator)
    draws = torch.stack([loaded.float(), of_global, of_model])
    gain = (model.draws[:, samples] * draws).sum(0) + model.places[samples] * places
    return -(gain + model.multiples[samples]).mean()


def _gather(folder, trainers):
    """So that every trainer computes at least one batch."""
    (folder / str(os.getpid())).touch()
    while len(list(folder.iterdir())) < trainers:
        time.sleep(0.002)
