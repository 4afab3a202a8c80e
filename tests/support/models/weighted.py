"""The classifier with means over only some of a batch's samples, as a mean over tokens is."""

import torch.nn.functional as F
from evaluated import build_model, eval_data, train_data

__all__ = ["build_model", "eval_data", "train_data"]


def compute_loss(model, batch):
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels, ignore_index=0), (labels != 0).sum()


def compute_metrics(model, batch):
    inputs, labels = batch
    chances = model(inputs).softmax(1)
    ones = labels == 1
    return {"confidence": chances.amax(1).mean(), "Ones": (chances[ones, 1].mean(), ones.sum())}
