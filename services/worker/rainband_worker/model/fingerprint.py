"""A few numbers that stand for a dataset's contents, for workers to compare.

A hash would not do: unlike CPUs and image decoders give slightly different values for one file.
"""

import math
import multiprocessing
import random
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from multiprocessing.connection import Connection
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from rainband.v1.node_pb2 import DataView
from rainband_worker.model.batches import Batches
from rainband_worker.model.seeds import own_generators

_PLACES, _NEIGHBOURS = 4, 2
"""Neighbours are in one file as a rule, and so cost one read."""
_MAX_FIELDS, _MAX_VALUES = 32, 1 << 16
_PROJECTIONS = 4
_READ_SECONDS = 10.0


class Sampling:
    """Reads in a forked process, so that the datasets stay as they were. Start it before any channel.

    A sample that raises, crashes or hangs costs only the fingerprint; training will come to it.
    """

    def __init__(self, batches: Batches) -> None:
        self._lengths = batches.plan.train_samples, batches.plan.eval_samples
        self._results, theirs = multiprocessing.Pipe(duplex=False)
        context = multiprocessing.get_context("fork")
        self._reader = context.Process(target=self._read, args=(batches, theirs))
        with theirs:
            self._reader.start()
        self._deadline = time.monotonic() + _READ_SECONDS

    def views(self) -> list[DataView]:
        """Of the training data, and of the held-out data."""
        views = [DataView(samples=length) for length in self._lengths]
        with self._results, suppress(EOFError):
            for view in views:
                if self._results.poll(max(self._deadline - time.monotonic(), 0)):
                    view.MergeFromString(self._results.recv_bytes())
        self._reader.kill()
        self._reader.join()
        return views

    def _read(self, batches: Batches, results: Connection) -> None:
        torch.set_num_threads(1)
        own_generators.follow = True
        for held_out, length in enumerate(self._lengths):
            draw = random.Random(length)
            starts = [int(draw.random() * length) for _ in range(_PLACES if length else 0)]
            indices = [(start + step) % length for start in starts for step in range(_NEIGHBOURS)]
            view = DataView()
            with suppress(Exception):
                view.fingerprint.extend(fingerprint(batches.sample(bool(held_out), indices)))
            results.send_bytes(view.SerializeToString())


def fingerprint(samples: object) -> list[float]:
    return [number for field in islice(_fields(samples), _MAX_FIELDS) for number in _sketch(field)]


def _fields(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value.detach().to_dense()
    elif isinstance(value, str):
        if not value.startswith("/"):  # machines may keep the same data in different places
            yield torch.tensor(list(value.encode(errors="replace")))
    elif isinstance(value, Real) or hasattr(value, "__array_interface__"):
        yield torch.from_numpy(np.array(value, dtype=np.float64))
    elif isinstance(value, Mapping):
        yield from _fields([value[key] for key in sorted(value, key=str)])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _fields(item)


def _sketch(field: Tensor) -> list[float]:
    """Its level, its spread, and its likeness to a few fixed waves."""
    values = field.reshape(-1)[:: field.numel() // _MAX_VALUES + 1]
    values = values.cpu().double().nan_to_num(0, 0, 0)
    mean = values.mean().nan_to_num().item()
    spread = (values - mean).norm().item()
    size = math.hypot(mean * len(values) ** 0.5, spread)
    phases = torch.arange(len(values), dtype=torch.float64).square()
    waves = torch.outer(torch.arange(2, 2 + _PROJECTIONS).double().log(), phases).cos()
    # Where the values are all but equal, their differences are rounding.
    likeness = waves @ (values - mean) / (spread + 1e-3 * size or 1)
    return [math.log1p(size), mean * len(values) ** 0.5 / (size or 1), *likeness.tolist()]
