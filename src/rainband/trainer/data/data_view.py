"""A few numbers that stand for a dataset's contents, for workers to compare.

A hash would not do: unlike CPUs and image decoders give slightly different values for one file.
"""

import math
import multiprocessing
import random
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from itertools import islice
from multiprocessing.connection import Connection
from numbers import Number

import numpy as np
import torch
from torch import Tensor

from rainband.node.descriptors import unshare_descriptors
from rainband.trainer.data.batches import Batches
from rainband.trainer.randomness.seeds import own_generators
from rainband.v1.node_pb2 import DataView

_PLACES, _NEIGHBOURS = 4, 2
"""Neighbours are in one file as a rule, and so cost one read."""
_MAX_FIELDS, _MAX_VALUES = 32, 1 << 16
_PROJECTIONS = 4
_READINGS = 3
_LARGEST = 1e100
"""Of a value, so that sums of squares stay finite."""
READ_SECONDS = 3.0
"""The most that slow data can delay a trainer's start. The model is built meanwhile."""


class Sampling:
    """Reads in a forked process, so that the datasets stay as they were.

    Start it before any channel. A sample that raises, crashes or hangs costs only the
    fingerprint; training will come to it.
    """

    def __init__(self, batches: Batches) -> None:
        self._lengths = batches.plan.train_samples, batches.plan.eval_samples
        self._results, theirs = multiprocessing.Pipe(duplex=False)
        context = multiprocessing.get_context("fork")
        # A daemon, so that a trainer that fails meanwhile does not wait for it.
        self._reader = context.Process(target=self._read, args=(batches, theirs), daemon=True)
        with theirs:
            self._reader.start()
        self._deadline = time.monotonic() + READ_SECONDS

    def views(self) -> list[DataView]:
        """Of the training data, and of the held-out data."""
        views = [DataView(samples=length) for length in self._lengths]
        with self._results, suppress(EOFError):
            for view in views:
                if not self._results.poll(max(self._deadline - time.monotonic(), 0)):
                    break
                view.MergeFromString(self._results.recv_bytes())
        self._reader.kill()
        # One that is stuck on a network file system does not die at once.
        threading.Thread(target=self._reader.join, daemon=True).start()
        return views

    def _read(self, batches: Batches, results: Connection) -> None:
        unshare_descriptors(keep=results.fileno())
        torch.set_num_threads(1)
        # Left to run on, they show as randomness: one that nobody seeded differs on each worker.
        own_generators.follow = False
        for held_out, length in enumerate(self._lengths):
            view = DataView()
            if length:
                with suppress(Exception):
                    view.statistics.extend(_steady_fingerprint(batches, bool(held_out), length))
            results.send_bytes(view.SerializeToString())


def _steady_fingerprint(batches: Batches, held_out: bool, length: int) -> list[float]:
    """Empty for samples that differ from one reading to the next, as they would between workers."""
    draw = random.Random(length)
    starts = [int(draw.random() * length) for _ in range(_PLACES)]
    indices = [(start + step) % length for start in starts for step in range(_NEIGHBOURS)]
    readings = (fingerprint(batches.sample(held_out, indices)) for _ in range(_READINGS))
    first = next(readings)
    return first if all(reading == first for reading in readings) else []


def fingerprint(samples: object) -> list[float]:
    return [number for field in islice(_fields(samples), _MAX_FIELDS) for number in _sketch(field)]


def _fields(value: object) -> Iterator[Tensor]:
    """Objects of other classes are passed over: what they hold may belong to the machine."""
    if isinstance(value, Tensor):
        yield from _dense_parts(value.detach())
    elif isinstance(value, str):
        if not value.startswith("/"):  # machines may keep the same data in different places
            yield from _fields(value.encode(errors="replace"))
    elif isinstance(value, bytes | bytearray):
        yield torch.from_numpy(np.frombuffer(value, np.uint8).copy())
    elif isinstance(value, Number) or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        if array.dtype.kind in "biufc":
            kind = np.complex128 if array.dtype.kind == "c" else np.float64
            yield from _dense_parts(torch.from_numpy(array.astype(kind, order="C")))
        elif isinstance(value, np.ndarray):
            yield from _fields(value.tolist())
    elif isinstance(value, Mapping):
        yield from _fields([value[key] for key in sorted(value, key=str)])
    elif is_dataclass(value):
        yield from _fields([getattr(value, field.name, None) for field in fields(value)])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _fields(item)


def _dense_parts(tensor: Tensor) -> Iterator[Tensor]:
    if tensor.is_nested:
        yield from _fields(tensor.unbind())
    elif tensor.layout is not torch.strided:  # dense, it might not fit in memory
        sparse = tensor.to_sparse_coo().coalesce()
        yield from _fields([sparse.indices(), sparse.values()])
    elif tensor.is_complex():
        yield from (tensor.real, tensor.imag)
    else:
        yield tensor.dequantize() if tensor.is_quantized else tensor


def _sketch(field: Tensor) -> list[float]:
    """Its level, its spread, and its likeness to a few fixed waves."""
    values = field.reshape(-1)[:: field.numel() // _MAX_VALUES + 1]
    values = values.cpu().double().nan_to_num(0, 0, 0).clamp(-_LARGEST, _LARGEST)
    mean = values.mean().nan_to_num().item()
    spread = (values - mean).norm().item()
    size = math.hypot(mean * len(values) ** 0.5, spread)
    phases = torch.arange(len(values), dtype=torch.float64).square()
    waves = torch.outer(torch.arange(2, 2 + _PROJECTIONS).double().log(), phases).cos()
    # Where the values are all but equal, their differences are rounding.
    likeness = waves @ (values - mean) / (spread + 1e-3 * size or 1)
    return [math.log1p(size), mean * len(values) ** 0.5 / (size or 1), *likeness.tolist()]
