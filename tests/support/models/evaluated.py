"""The classifier with held-out data and, if `params.noisy`, layers that heed eval mode."""

import classifier
from classifier import WIDTH, make_samples, train_data
from torch import nn
from torch.utils.data import TensorDataset

__all__ = ["train_data"]


def build_model(params):
    first, tanh, last = classifier.build_model()
    noisy = [nn.BatchNorm1d(WIDTH), nn.Dropout(0.5)] if params.get("noisy") else []
    return nn.Sequential(first, tanh, *noisy, last)


def eval_data(params):
    return TensorDataset(*make_samples(params["eval_samples"], seed=2))
