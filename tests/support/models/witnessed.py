"""`ailing.py` with a witness. A batch takes longer while there is a file `slow` in its folder."""

import time
from pathlib import Path

import ailing
import witness
from ailing import eval_data, train_data

__all__ = ["eval_data", "train_data"]


def build_model(params):
    model = ailing.build_model(params)
    model["clock"] = witness.new_clock()
    return model


def build_hooks(params):
    return [getattr(witness, params["witness"])(params)]


def compute_loss(model, batch, params):
    loss = ailing.compute_loss(model, batch, params)
    if model.training and Path(params["folder"], "slow").exists():
        time.sleep(params["slowing"])
    return loss + witness.tick(model.clock, params["rate"]), len(batch[0])
