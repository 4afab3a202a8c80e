"""The recorded classifier, with held-out data."""

import torch
from classifier import make_samples
from recorded import build_model, compute_loss, train_data
from torch.utils.data import TensorDataset

__all__ = ["build_model", "compute_loss", "train_data"]


def eval_data(params):
    count = params["eval_samples"]
    return TensorDataset(*make_samples(count, seed=2), torch.arange(count))
