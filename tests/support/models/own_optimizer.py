"""The classifier with the optimizers and the scheduler that `params` names."""

from classifier import build_model, train_data
from torch import optim
from torch.optim import lr_scheduler

__all__ = ["build_model", "train_data"]


def build_optimizer(model, params):
    weights, biases = [model[0].weight, model[2].weight], [model[0].bias, model[2].bias]
    if params["optimizer"] == "two":
        return [optim.SGD(weights, lr=0.1, momentum=0.9), optim.Adam(biases, lr=0.01)]
    groups = [{"params": weights}, {"params": biases, "lr": 0.02, "weight_decay": 0}]
    return optim.AdamW(groups, lr=0.005, weight_decay=0.1)


def build_scheduler(optimizer, total_steps, params):
    match params["scheduler"]:
        case "step":
            return lr_scheduler.StepLR(optimizer, step_size=10, gamma=0.3)
        case "cosine":
            return lr_scheduler.CosineAnnealingLR(optimizer, total_steps)
        case "one_cycle":
            return lr_scheduler.OneCycleLR(optimizer, [0.01, 0.03], total_steps=total_steps)
