"""Writes down how far a run has come as its trainers see it, which `tests/chaos/journal.py` reads.

`journal.log` in `params.folder` gets a line whenever a trainer's weights have moved on: the time,
the process, when that began, the *position*, the *stamp*, and whether a batch follows.

Where gradients are applied, the model has a `clock` of two weights. The first counts the updates,
and is the position. The second, the stamp, gets a gradient that is new each time that a batch is
computed, so a step that is taken again leaves another stamp.
"""

import os
import random
import time
from pathlib import Path

import torch
from torch import nn

import rainband

BEGAN = time.monotonic()


def new_clock():
    return nn.Parameter(torch.zeros(2))


def tick(clock, rate):
    """A term for the loss, whose value is 0. Plain SGD must apply it, at this rate."""
    gradient = torch.tensor([-1.0, random.SystemRandom().uniform(-1, 1)]) / rate
    return ((clock - clock.detach()) * gradient).sum()


class Witness(rainband.Hook):
    def __init__(self, params):
        self._path, self._latest = Path(params["folder"], "journal.log"), None

    def before_batch(self, batch, model):
        self.look(model)

    def look(self, model, has_batch=True):
        if (seen := (*self._read(model), int(has_batch))) != self._latest:
            self._latest = seen
            with self._path.open("a") as log:
                log.write(" ".join(map(str, (time.monotonic(), os.getpid(), BEGAN, *seen))) + "\n")

    def _read(self, model):
        updates, stamp = model.clock.tolist()
        return round(updates), stamp


class SteppingWitness(Witness):
    """With the optimizer on the workers, a step is finished as soon as one of them has taken it."""

    def after_step(self, model):
        self.look(model, has_batch=False)


class ReplicaWitness(Witness):
    """For `counting.py` with one sample to a batch, where a replica's weights are partly its own.

    The position is one more than the last batch that has reached it from the servers.
    """

    def __init__(self, params):
        super().__init__(params)
        self._may_be_foreign = torch.ones(params["samples"], dtype=torch.bool)

    def before_batch(self, batch, model):
        self.look(model)
        [samples] = batch
        self._may_be_foreign[samples] &= model["counts"][samples] != 0

    def _read(self, model):
        foreign = ((model["counts"] != 0) & self._may_be_foreign).nonzero()
        return int(foreign[-1]) + 1 if len(foreign) else 0, 0.0
