"""Handwritten digits, 8×8 pixels, from the copy inside scikit-learn: nothing to download.

Train with `rainband train examples/digits.py --workers 2 --epochs 30 --lr 0.01`.
"""

import torch
from torch import nn
from torch.utils.data import TensorDataset


def build_model(params: dict) -> nn.Module:
    width = params.get("width", 128)
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))


def train_data() -> TensorDataset:
    return _digits(held_out=False)


def eval_data() -> TensorDataset:
    return _digits(held_out=True)


def _digits(held_out: bool) -> TensorDataset:
    # This import takes over a second, which code that only builds the model need not pay.
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    images = torch.tensor(pixels / 16, dtype=torch.float32)
    every_fifth = torch.arange(len(labels)) % 5 == 0
    chosen = every_fifth if held_out else ~every_fifth
    return TensorDataset(images[chosen], torch.tensor(labels)[chosen])
