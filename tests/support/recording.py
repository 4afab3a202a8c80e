"""Runs of models/recorded.py, and what their trainers saw."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from tests.support.reference import BATCH_SIZE, MODELS


class Visit(NamedTuple):
    trainer: int
    samples: tuple[int, ...]
    weights: torch.Tensor
    training: bool

    @property
    def batch(self):
        """Its number, in a run of one epoch that is not shuffled."""
        return self.samples[0] // BATCH_SIZE


def record(train, tmp_path, params, model="recorded.py", **spec):
    """Gives the completed run and its visits, in order. With `in_turn`, only those that ran."""
    folder = Path(tempfile.mkdtemp(dir=tmp_path))
    spec = {"workers": 3, "shards": 2, "batch_size": BATCH_SIZE, "shuffle": False} | spec
    try:
        run = train(MODELS / model, params=params | {"folder": str(folder)}, **spec)
        count = len(list(folder.glob("*.visit"))) - (params.get("in_turn", 1) - 1)
    finally:
        (folder / "open").touch()
    paths = (folder / f"{number}.visit" for number in range(count))
    return run, [Visit(*torch.load(path, weights_only=True)) for path in paths]
