"""The models, data and recipe of the speed benchmarks: a model file, which the peers import too.

S is an MLP of 0.9 MB, C is two convolutions and two dense layers, M is an MLP of 7.4 MB, L is an
MLP of 40 MB, and XL is L made ten times as large by more layers. MLP-67 and MLP-107 are named for
their megabytes. `shapes.py` has the models for a GPU.
"""

import os
import time
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import journal
import server_clock
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from shapes import SHAPES
from torch import nn
from torch.utils.data import TensorDataset

WIDTHS = {
    "S": [256, 128],
    "M": [1024] * 2,
    "L": [2048] * 3,
    "XL": [2048] * 24,
    "MLP-67": [2240] * 4,
    "MLP-107": [2048] * 7,
}


class Recipe(NamedTuple):
    batch_size: int
    optimizer: str
    """Its name in `torch.optim`."""
    settings: dict[str, float]
    clip_norm: float | None = None
    precision: str = "fp32"

    @property
    def solver(self) -> dict:
        """The same, for a spec."""
        return {"type": self.optimizer.lower(), **self.settings, "clip_norm": self.clip_norm}


SGD = Recipe(64, "SGD", {"lr": 0.05, "momentum": 0.9})
ADAMW = Recipe(8, "AdamW", {"lr": 0.001}, clip_norm=1.0)
RECIPES = {
    "M": ADAMW,
    "MLP-107": SGD._replace(batch_size=4),  # only its server is measured
    "ResNet-50": ADAMW._replace(batch_size=64, precision="bf16"),
    "GPT-2": ADAMW._replace(precision="bf16"),
}


def recipe(params: dict) -> Recipe:
    own = RECIPES.get(params["model"], SGD)
    return own._replace(batch_size=4) if params.get("small") else own


def build_model(params: dict) -> nn.Module:
    if shape := SHAPES.get(params["model"]):
        return shape(params["small"])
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
    if shape := SHAPES.get(params["model"]):
        return shape.data(params["small"])
    return split(params, "train")


def split(params: dict, name: str) -> TensorDataset:
    tensors = load_file(params["data"])
    return TensorDataset(tensors[f"{name}.images"], tensors[f"{name}.labels"])


def compute_loss(model: nn.Module, batch: list[torch.Tensor], params: dict) -> torch.Tensor:
    if params.get("journal"):
        is_slow = "delay" in params and _is_straggler(params["scratch"])
        journal.note(params["scratch"], "slow-batch" if is_slow else "batch", 0)
    if "sleep" in params:  # stands for an accelerator's time, which costs the cores nothing
        time.sleep(params["sleep"])
    if "delay" in params and _is_straggler(params["scratch"]):
        time.sleep(params["delay"])
    if "server_pid" in params:
        server_clock.note(params["scratch"], params["server_pid"])
    if "stamp" in params:
        with Path(params["stamp"]).open("a") as file:
            print(time.time(), file=file)
    return F.cross_entropy(model(batch[0]), batch[1].flatten())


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
