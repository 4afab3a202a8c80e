"""The classifier, writing down each visit to `compute_loss` as a numbered file in `params.folder`.

Two keys take the luck out of a run with several trainers:

- `gather: N` holds each trainer at its first batch until N have one.
- `in_turn: N` lets one of N trainers run at a time, in the order of their visits. Each is held
  until the one before it is back with another batch, and so has done any push and fetch.

A file named `open` lets everyone through. The batch with the sample `spoiled` has a loss of NaN.
"""

import os
import time
from itertools import count
from pathlib import Path

import torch
import torch.nn.functional as F
from classifier import build_model, make_samples
from torch.nn.utils import parameters_to_vector
from torch.utils.data import TensorDataset

__all__ = ["build_model"]

_numbers = count()


def train_data(params):
    return TensorDataset(*make_samples(params["samples"], seed=1), torch.arange(params["samples"]))


def compute_loss(model, batch, params):
    inputs, labels, samples = batch
    folder = Path(params["folder"])
    weights = parameters_to_vector(model.parameters()).detach()
    number = _record(folder, (os.getpid(), tuple(samples.tolist()), weights, model.training))
    if trainers := params.get("gather"):
        _hold(folder, lambda: len(list(folder.glob("*.trainer"))) >= trainers)
    if trainers := params.get("in_turn"):
        _hold(folder, (folder / f"{number + trainers - 1}.visit").exists)
    is_spoiled = params.get("spoiled") in samples.tolist()
    return F.cross_entropy(model(inputs), labels) * (torch.nan if is_spoiled else 1)


def _record(folder, visit):
    """Linking claims a number that nobody else has, and shows the file only once it is whole."""
    draft = folder / f"{os.getpid()}.draft"
    torch.save(visit, draft)
    (folder / f"{os.getpid()}.trainer").touch()
    while True:
        number = next(_numbers)
        try:
            os.link(draft, folder / f"{number}.visit")
        except FileExistsError:
            continue
        draft.unlink()
        return number


def _hold(folder, condition):
    while not (condition() or (folder / "open").exists()):
        time.sleep(0.001)
