"""The classifier with a witness, and an optimizer that has state. `params.ballast` adds weights."""

import classifier
import torch
import torch.nn.functional as F
import witness
from steering import visit
from torch import nn
from torch.utils.data import TensorDataset


def build_model(params):
    model = nn.ModuleDict({"net": classifier.build_model()})
    model.clock = witness.new_clock()
    model.ballast = nn.Parameter(torch.zeros(params.get("ballast", 1)))
    return model


def build_optimizer(model):
    rest = {"params": [*model.net.parameters(), model.ballast], "lr": 0.003, "momentum": 0.9}
    return torch.optim.SGD([rest, {"params": [model.clock]}], lr=1.0)


def build_hooks(params):
    return [witness.Witness(params)]


def train_data(params):
    count = params["samples"]
    return TensorDataset(*classifier.make_samples(count, seed=1), torch.arange(count))


def compute_loss(model, batch, params):
    inputs, labels, samples = batch
    visit(samples, params)
    loss = F.cross_entropy(model.net(inputs), labels)
    return loss + witness.tick(model.clock, 1.0) + model.ballast[0] ** 2, len(batch[0])
