"""DOWNPOUR (Dean et al., 2012) in one process, for trainers that ran in turn."""

import math
from dataclasses import dataclass, field

import torch
from torch.nn.utils import parameters_to_vector

from tests.support.reference import (
    assert_close,
    loss_on,
    new_model,
    set_rate,
    weights_of,
)


@dataclass
class Worker:
    weights: torch.Tensor
    version: int = 0
    since_fetch: int = 0
    pending: list = field(default_factory=list)
    """The (samples, gradient) of each batch since the last push."""


class DownpourReplay:
    def __init__(self, data, make_optimizer, *, n_push=1, n_fetch=1, max_staleness=math.inf):
        self.data, self.n_push, self.n_fetch = data, n_push, n_fetch
        self.max_staleness = max_staleness
        self.server = new_model()
        self.optimizer = make_optimizer(self.server.parameters())
        self.versions = [weights_of(self.server)]
        self.applied = []
        """The samples of each batch that counted."""
        self.staleness = []
        """Of each push that counted."""
        self.too_stale = 0

    def replay(self, visits, *, rate=None, transform=None):
        """Checks the weights that each visit saw, and gives the last version.

        `rate(visit)` is a push's learning rate. `transform(visit, gradient)` is what a batch adds
        to its push.
        """
        workers = {visit.trainer: Worker(self.versions[0]) for visit in visits}
        for number, visit in enumerate(visits):
            worker = workers[visit.trainer]
            if not visit.training:
                self._fetch(worker)
                continue
            assert_close(visit.weights, worker.weights, f"the weights of visit {number}")
            model = new_model(worker.weights)
            loss = loss_on(model, self.data, visit.samples)
            gradient = parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))
            if transform:
                gradient = transform(visit, gradient)
            worker.pending.append((visit.samples, gradient))
            worker.since_fetch += 1
            refused = False
            if len(worker.pending) == self.n_push:
                if rate:
                    set_rate(self.optimizer, rate(visit))
                refused = not self._push(worker)
            if refused or worker.since_fetch == self.n_fetch:
                self._fetch(worker)
        return self.versions[-1]

    def _fetch(self, worker):
        worker.weights, worker.version = self.versions[-1], len(self.versions) - 1
        worker.since_fetch = 0

    def _push(self, worker):
        batches, gradients = zip(*worker.pending, strict=True)
        worker.pending = []
        staleness = len(self.versions) - 1 - worker.version
        if set(batches) & set(self.applied):  # a copy of a straggler's, which came second
            return False
        if staleness > self.max_staleness:
            self.too_stale += 1
            return False
        carrier = new_model(sum(gradients))
        for parameter, gradient in zip(self.server.parameters(), carrier.parameters(), strict=True):
            parameter.grad = gradient.detach()
        self.optimizer.step()
        self.versions.append(weights_of(self.server))
        self.applied += batches
        self.staleness.append(staleness)
        return True
