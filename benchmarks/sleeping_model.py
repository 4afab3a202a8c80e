"""A model file: 12 equal layers of 7.1 MB in all, whose backward pass can sleep before each.

The sleep stands for an accelerator's time, which costs the cores nothing. Only the last sample of a
batch asks for it, so of several micro-batches only the last one sleeps.
"""

import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

LAYERS, WIDTH, BATCH_SIZE = 12, 384, 8
BYTES = 4 * LAYERS * WIDTH * (WIDTH + 1)
SPEC = {"model": __file__, "batch_size": BATCH_SIZE, "shuffle": False}
"""Unshuffled, so that the sample that sleeps stays the last of its batch."""
_BATCHES = 256


class Layers(nn.ModuleList):
    def forward(self, x: Tensor, sleep: float) -> Tensor:
        for layer in self:
            output = layer(x)
            if sleep:  # the hook runs before this layer's gradients are computed
                output.register_hook(lambda _: time.sleep(sleep / len(self)))
            x = x + output.tanh()
        return x


def build_model() -> nn.Module:
    return Layers(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))


def train_data(params: dict) -> TensorDataset:
    sleeps = torch.zeros(_BATCHES * BATCH_SIZE)
    sleeps[BATCH_SIZE - 1 :: BATCH_SIZE] = params["sleep"]
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(len(sleeps), WIDTH, generator=generator)
    return TensorDataset(inputs, inputs.argmax(1), sleeps)


def compute_loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    inputs, labels, sleeps = batch
    return F.cross_entropy(model(inputs, sleeps.sum().item()), labels)
