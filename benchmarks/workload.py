"""The models, data and recipe of the speed benchmarks: a model file, which the peers import too.

S is an MLP of 0.9 MB, C is two convolutions and two dense layers, L is an MLP of 40 MB, and XL
is L made ten times as large by more layers.
"""

import os
import time
from functools import cache
from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

BATCH_SIZE = 64
SOLVER = {"lr": 0.05, "momentum": 0.9}
WIDTHS = {"S": [256, 128], "L": [2048] * 3, "XL": [2048] * 24}


def build_model(params: dict) -> nn.Module:
    if params["model"] == "C":
        return nn.Sequential(
            *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
        )
    widths = [28 * 28, *WIDTHS[params["model"]]]
    model = nn.Sequential(nn.Flatten())
    for inputs, outputs in pairwise(widths):
        model.extend([nn.Linear(inputs, outputs), nn.ReLU()])
    return model.append(nn.Linear(widths[-1], 10))


def train_data(params: dict) -> TensorDataset:
    return split(params, "train")


def split(params: dict, name: str) -> TensorDataset:
    tensors = load_file(params["data"])
    return TensorDataset(tensors[f"{name}.images"], tensors[f"{name}.labels"])


def compute_loss(model: nn.Module, batch: list[torch.Tensor], params: dict) -> torch.Tensor:
    if "delay" in params and _is_straggler(params["scratch"]):
        time.sleep(params["delay"])
    if "stamp" in params:
        with Path(params["stamp"]).open("a") as file:
            print(time.time(), file=file)
    return F.cross_entropy(model(batch[0]), batch[1])


def accuracy(model: nn.Module, params: dict) -> float:
    images, labels = split(params, "test").tensors
    with torch.no_grad():
        guesses = torch.cat([model(batch).argmax(1) for batch in images.split(1000)])
    return (guesses == labels).double().mean().item()


@cache
def _is_straggler(scratch: str) -> bool:
    """The first process to ask."""
    try:
        os.close(os.open(Path(scratch) / "straggler", os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True
