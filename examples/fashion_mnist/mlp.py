"""A multilayer perceptron for Fashion-MNIST, 784-256-128-10 unless `params.widths` is given."""

from itertools import pairwise

from fashion_data import load_split
from torch import nn
from torch.utils.data import TensorDataset


def build_model(params: dict) -> nn.Module:
    widths = [28 * 28, *params.get("widths", [256, 128])]
    model = nn.Sequential(nn.Flatten())
    for inputs, outputs in pairwise(widths):
        model.extend([nn.Linear(inputs, outputs), nn.ReLU()])
    return model.append(nn.Linear(widths[-1], 10))


def train_data(params: dict) -> TensorDataset:
    return load_split("train", params.get("data"))


def eval_data(params: dict) -> TensorDataset:
    return load_split("t10k", params.get("data"))
