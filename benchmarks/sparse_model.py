"""A model file with one sparse table of `params.rows` rows, for `embeddings.py`."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

WIDTH, LOOKUPS, BATCH_SIZE, RATE = 16, 8, 256, 0.05


def build_model(params: dict) -> nn.Module:
    rows = torch.full((params["rows"], WIDTH), 0.1)  # far quicker to make than random ones
    table = nn.EmbeddingBag.from_pretrained(rows, freeze=False, sparse=True)
    return nn.Sequential(table, nn.Linear(WIDTH, 64), nn.ReLU(), nn.Linear(64, 2))


def train_data(params: dict) -> TensorDataset:
    ids = torch.randint(params["rows"], (200_000, LOOKUPS))
    return TensorDataset(ids, ids[:, 0] % 2)
