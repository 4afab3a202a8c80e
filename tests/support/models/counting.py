"""A weight for each sample, which plain SGD raises by the same amount whenever it is applied."""

import torch
from steering import visit
from torch import nn
from torch.utils.data import TensorDataset


def build_model(params):
    return nn.ParameterDict({"counts": nn.Parameter(torch.zeros(params["samples"]))})


def train_data(params):
    return TensorDataset(torch.arange(params["samples"]))


def compute_loss(model, batch, params):
    [samples] = batch
    visit(samples, params)
    return -model["counts"][samples].mean()
