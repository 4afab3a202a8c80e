"""Loops that keep their own optimizer, chosen by `params.recipe`.

With `params.folder`, a test can see and hold the trainers through `steering`.
"""

from copy import deepcopy

import torch
import torch.nn.functional as F
from classifier import CLASSES, FEATURES, make_samples
from classifier import build_model as classifier
from steering import Saves, visit
from torch import nn, optim
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import TensorDataset


class Secant(optim.Optimizer):
    """It keeps a rate in its group, a count in an int, and each gradient without copying it."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "history": []})

    @torch.no_grad()
    def step(self):
        [group] = self.param_groups
        norm = nn.utils.get_total_norm([p.grad for p in group["params"]]).item()
        group["history"] = [*group["history"][-2:], norm]
        for p in group["params"]:
            state = self.state[p]
            state["count"] = state.get("count", torch.tensor(2**40)) + 1
            rate = group["lr"] / sum(group["history"]) * (1 + int(state["count"]) % 2)
            p.sub_(1.5 * p.grad - 0.5 * state.get("last", p.grad), alpha=rate)
            state["last"] = p.grad


def build_model(params):
    model = nn.ModuleDict({"net": classifier()})
    if params["recipe"] == "gan":
        model["generator"] = nn.Linear(CLASSES, FEATURES)
    if params["recipe"] == "average":
        model["average"] = deepcopy(model["net"]).requires_grad_(False)
    # Muon rounds to bfloat16, which would blow the last bit of a float32 sum up to 1e-4.
    return model.double() if params["recipe"] == "muon" else model


def train_data(params):
    inputs, labels = make_samples(params["samples"], seed=1)
    inputs = inputs.double() if params["recipe"] == "muon" else inputs
    return TensorDataset(inputs, labels, torch.arange(params["samples"]))


def train_loop(run):
    if "folder" in run.params:
        run.keep(saves=Saves(run.params))
    RECIPES[run.params["recipe"]](run, run.model["net"])


def batches_of(step, run):
    for inputs, labels, samples in step:
        if "folder" in run.params:
            visit(samples, run.params)
        yield inputs, labels


def classify(step, run):
    for inputs, labels in batches_of(step, run):
        step.backward(F.cross_entropy(run.model["net"](inputs), labels))


def stepping(*make_optimizers):
    def recipe(run, net):
        optimizers = [make(net) for make in make_optimizers]
        run.keep(**{f"optimizer{n}": each for n, each in enumerate(optimizers)})
        for step in run.steps():
            classify(step, run)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    return recipe


def by_hand(run, net):
    optimizer, seen = optim.AdamW(net.parameters()), {"steps": 0, "loss": torch.tensor(1.0)}
    run.keep(optimizer=optimizer, seen=seen)
    for step in run.steps():
        seen["steps"] += 1
        optimizer.param_groups[0]["lr"] = 0.01 * seen["loss"].item() / seen["steps"] ** 0.5
        optimizer.zero_grad()
        classify(step, run)
        nn.utils.clip_grad_norm_(net.parameters(), 1.25)
        optimizer.step()
        seen["loss"].fill_(step.loss)


def average(run, net):
    optimizer = optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
    scheduler = optim.lr_scheduler.MultiStepLR(optimizer, [5, 12, 30])
    ema = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    run.keep(optimizer=optimizer, scheduler=scheduler, ema=ema)
    for step in run.steps():
        classify(step, run)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        ema.update_parameters(net)
        run.model["average"].load_state_dict(ema.module.state_dict())


def gan(run, critic):
    generator = run.model["generator"]
    optimizers = [optim.Adam(each.parameters(), 0.002, eps=1e-4) for each in (critic, generator)]
    run.keep(critic=optimizers[0], generator=optimizers[1])
    for step in run.steps():
        for real, _ in batches_of(step, run):
            fake = generator(real[:, -CLASSES:])
            if step.index % 2:
                step.backward(F.softplus(-critic(fake)).mean())
            else:
                step.backward(
                    (F.softplus(-critic(real)) + F.softplus(critic(fake.detach()))).mean()
                )
        assert step.index % 2 or generator.weight.grad is None
        optimizers[step.index % 2].step()
        run.model.zero_grad()


RECIPES = {
    "muon": stepping(
        lambda net: optim.Muon([p for p in net.parameters() if p.ndim == 2], lr=0.02),
        lambda net: optim.AdamW([p for p in net.parameters() if p.ndim != 2]),
    ),
    "adafactor": stepping(lambda net: optim.Adafactor(net.parameters(), lr=0.02)),
    "own class": stepping(lambda net: Secant(net.parameters())),
    "by hand": by_hand,
    "average": average,
    "gan": gan,
}
