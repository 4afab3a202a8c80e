"""A small classifier on made-up data, with nothing but the required functions.

The first weight matrix is over four fifths of the model, so an even cut in two goes through it.
"""

import torch
from torch import nn
from torch.utils.data import TensorDataset

FEATURES, WIDTH, CLASSES = 32, 48, 4


def make_samples(count, seed):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, FEATURES, generator=generator)
    return inputs, inputs[:, :CLASSES].argmax(1)


def build_model():
    # Unlike ReLU, tanh has no kink at which a rounding error could become a large one.
    return nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.Tanh(), nn.Linear(WIDTH, CLASSES))


def train_data(params):
    return TensorDataset(*make_samples(params["samples"], seed=1))
