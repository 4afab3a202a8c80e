"""Two sparse tables and a dense layer. Most rows are touched rarely, and some never."""

import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.data import TensorDataset

ROWS, WIDTH = 301, 6


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(ROWS, WIDTH, sparse=True, padding_idx=0)
        self.history = nn.EmbeddingBag(ROWS, WIDTH, sparse=True)
        self.head = nn.Linear(WIDTH, 2)

    def forward(self, ids):
        return self.head(self.items(ids[:, 0]) * self.history(ids[:, 1:]) + self.items(ids[:, 1]))


def build_model():
    return Net()


def train_data():
    ids = (torch.rand(120, 4, generator=torch.Generator().manual_seed(1)) ** 2 * ROWS).long()
    return TensorDataset(ids, ids[:, 0] % 2)


def eval_data(params):
    return TensorDataset(*train_data()[: params.get("eval_samples")])


def build_optimizer(model, params):
    tables, dense = [model.items.weight, model.history.weight], model.head.parameters()
    match params["optimizer"]:
        case "sgd":
            return [optim.SGD(tables, lr=0.5), optim.SGD(dense, lr=0.1, momentum=0.9)]
        case "adagrad":
            return optim.Adagrad(model.parameters(), lr=0.1, eps=1e-4)
        case "adam":
            return [optim.SparseAdam(tables, lr=0.01, eps=1e-4), optim.Adam(dense, lr=0.01)]


def compute_metrics(model, batch):
    # All rows at once, as a recommender does when it ranks every item.
    return {"table": model.items.weight.square().sum()}


def loss_on(model, data, samples):
    return F.cross_entropy(model(data[0][list(samples)]), data[1][list(samples)])
