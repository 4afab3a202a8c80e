"""The classifier under the loss that `params.case` names, on samples of which some have no label.

In batches of 4, samples 8 to 15 make two batches with no label at all, and 20 to 23 a third.
"""

import torch
import torch.nn.functional as F
from classifier import build_model, make_samples
from torch.utils.data import TensorDataset, default_collate

__all__ = ["build_model"]

UNLABELLED = [1, 2, 3, *range(8, 16), 17, *range(20, 24), 30]


def samples():
    inputs, labels = make_samples(34, seed=1)
    labels[UNLABELLED] = -100
    return inputs, labels


def train_data():
    return TensorDataset(*samples())


eval_data = train_data


def collate(samples, params):
    if params["case"] == "emptied":
        samples = [sample for sample in samples if sample[1] >= 0]
    return default_collate(samples) if samples else None


def emptied(model, batch):
    if batch is None:
        return torch.tensor(0.0), 0
    return F.cross_entropy(model(batch[0]), batch[1]), len(batch[1])


def penalized(model, batch):
    inputs = batch[0].requires_grad_()
    height = model(inputs).logsumexp(1)
    [slope] = torch.autograd.grad(height.sum(), inputs, create_graph=True)
    return (height.square() + slope.square().sum(1)).mean()


def summed(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="sum")


def said_to_be_summed(model, batch):
    return model(batch[0]).square().sum() / 8, "sum"


def compute_loss(model, batch, params):
    return globals()[params["case"]](model, batch)
