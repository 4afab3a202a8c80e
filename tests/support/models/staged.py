"""A model file whose trainer treats the CPU as a GPU, and writes down what each step costs there.

A call of a kernel is one launch on a GPU. A wait is the training loop's, for the device's work.
"""

import json
import os
import sys
import threading
from collections import Counter
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

from rainband.trainer.device import device
from rainband.trainer.device.kernels.choice import Kernels

LAYERS, WIDTH = 12, 512
costs, pinned = Counter(), {}
copies = Counter()


def in_loop():
    return threading.current_thread() is threading.main_thread()


def count_calls(owner, name, cost):
    original = getattr(owner, name)

    def counted(*arguments, **keywords):
        costs[cost] += 1
        return original(*arguments, **keywords)

    setattr(owner, name, counted)


def download(self, source, host=None, original=device.Device.download):
    costs["downloads"] += 1
    costs["downloaded"] += source.nbytes
    copies["begun"] += 1
    number, arrival = copies["begun"], original(self, source, host)

    def wait():
        if in_loop() and number > copies["awaited"]:  # copies end in order
            costs["waits"] += 1
            copies["awaited"] = number
        return arrival()

    return wait


def count_reading(owner, name):
    """On a GPU, each of these would wait if it were given a tensor that is there."""
    original = getattr(owner, name)

    def reading(*arguments, **keywords):
        caller = sys._getframe(1).f_globals["__name__"]
        is_ours = caller.startswith(("rainband.trainer.", "rainband_worker."))
        is_on_host = caller.startswith(
            ("rainband.trainer.device.", "rainband.trainer.data.sampled")
        )
        if in_loop() and is_ours and not is_on_host:
            costs[f"{name} in {caller}"] += 1
        return original(*arguments, **keywords)

    setattr(owner, name, reading)


def pin(self, host):
    pinned[host.data_ptr()] = host.nbytes
    return lambda: pinned.pop(host.data_ptr())


device.is_interpreted = lambda: True
device.Device.download, device.Device.pin = download, pin
count_calls(device.Device, "upload", "uploads")
for kernel in ("change", "encode", "decode", "accumulate", "squared_norm"):
    count_calls(Kernels, kernel, "launches")
for method in ("item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__float__", "__int__"):
    count_reading(torch.Tensor, method)
count_reading(torch, "equal")


def build_model():
    layers = (nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
    return nn.Sequential(nn.Linear(4, WIDTH), nn.BatchNorm1d(WIDTH), *layers, nn.Linear(WIDTH, 2))


def train_data():
    inputs = torch.randn(512, 4, generator=torch.Generator().manual_seed(0))
    return TensorDataset(inputs, (inputs[:, 0] > 0).long())


def compute_loss(model, batch, params):
    """Its weight is a tensor, as a count of tokens is."""
    mapped = Path("/proc/self/maps").read_text().splitlines()
    shared = {int(line.partition("-")[0], 16) for line in mapped if "rainband-" in line}
    costs["pinned and unmapped"] = len(pinned.keys() - shared)
    with Path(params["folder"], f"costs-{os.getpid()}").open("a") as file:
        print(json.dumps(costs), file=file)
    costs.clear()
    return nn.functional.cross_entropy(model(batch[0]), batch[1]), (batch[1] >= 0).sum()
