"""Writes that leave no sign, on a worker that has sat out the run's first steps."""

from types import SimpleNamespace

import torch
from torch import nn

from rainband.trainer.changes.tracker import Changes
from rainband.trainer.model.inventory import Inventory


def idle_for_ten_steps():
    model = nn.ModuleDict({"student": nn.Linear(2, 2), "teacher": nn.Linear(2, 2)})
    model["teacher"].requires_grad_(False)
    groups = [{"params": list(model["student"].parameters())}]
    inventory = Inventory(model, SimpleNamespace(groups=groups, own_optimizer=True), False, ())
    origin = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    changes = Changes(model, inventory, origin.__getitem__, lambda: None, audits_weights=True)
    for _ in range(10):
        changes.take_back()
        changes.resume()
    return model, changes


def test_they_are_found_in_its_own_first_batches():
    model, changes = idle_for_ten_steps()
    for part in model.values():
        part.bias.detach().numpy()[:] = 7
    found = changes.take_back(after_batch=True)
    assert (list(found.edits), list(found.untrained)) == (["student.bias"], ["teacher.bias"])
    assert torch.equal(found.untrained["teacher.bias"], torch.full([2], 7.0))


def test_they_are_found_in_the_first_code_that_every_worker_runs():
    model, changes = idle_for_ten_steps()
    model["teacher"].bias.numpy()[:] = 7
    changes.settle()
    assert list(changes.untrained.moved) == ["teacher.bias"]
