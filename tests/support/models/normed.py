"""A classifier of a megabyte with BatchNorm. With `params.folder`, a test can hold its trainers."""

import torch
import torch.nn.functional as F
from classifier import CLASSES, FEATURES, make_samples
from steering import visit
from torch import nn
from torch.utils.data import TensorDataset


def build_model():
    first = nn.Linear(FEATURES, 512, bias=False), nn.BatchNorm1d(512), nn.Tanh()
    return nn.Sequential(*first, nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, CLASSES))


def train_data(params):
    return TensorDataset(*make_samples(params["samples"], seed=1), torch.arange(params["samples"]))


def compute_loss(model, batch, params):
    if model.training and "folder" in params:
        visit(batch[2], params)
    return F.cross_entropy(model(batch[0]), batch[1])
