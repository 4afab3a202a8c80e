"""The evaluated classifier, with trainers that a test can see and hold."""

import torch
import torch.nn.functional as F
from classifier import make_samples
from evaluated import build_model, eval_data
from steering import visit
from torch.utils.data import TensorDataset

__all__ = ["build_model", "eval_data"]


def train_data(params):
    return TensorDataset(*make_samples(params["samples"], seed=1), torch.arange(params["samples"]))


def compute_loss(model, batch, params):
    if model.training:
        visit(batch[2], params)
    return F.cross_entropy(model(batch[0]), batch[1])


def compute_metrics(model, batch):
    return {"accuracy": (model(batch[0]).argmax(1) == batch[1]).double().mean()}
