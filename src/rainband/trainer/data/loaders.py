"""Processes that load batches beside the trainer, for `loader_workers`."""

import copy
import io
import multiprocessing
import pickle
import signal
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

import torch

from rainband.node.signals import handle
from rainband.trainer.randomness.seeds import own_generators

_load: Callable[..., Any]


class Loaders:
    """They are forked, so the dataset need not be picklable. Start them before any channel."""

    def __init__(self, load: Callable[..., Any], count: int) -> None:
        context = multiprocessing.get_context("fork")
        self._pool = ProcessPoolExecutor(count, context, _prepare, (load,))
        self._pool.submit(int).result()  # the pool forks at its first task

    def start(self, *arguments: object) -> Future[bytes]:
        return self._pool.submit(_load_as_bytes, *arguments)

    @staticmethod
    def finish(started: Future[bytes]) -> Any:
        return pickle.loads(started.result())  # noqa: S301 - from our own child, as in DataLoader


def _prepare(load: Callable[..., Any]) -> None:
    global _load
    _load = load
    own_generators.follow = True
    for number in (signal.SIGINT, signal.SIGTERM):  # the trainer finishes its work in hand first
        handle(number, lambda: None)
    torch.set_num_threads(1)


def _load_as_bytes(*arguments: object) -> bytes:
    # Left to the pool, tensors would go through /dev/shm, which containers keep small.
    return as_bytes(_load(*arguments))


def as_bytes(value: object) -> bytes:
    _Pickler(file := io.BytesIO(), protocol=5).dump(value)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A view goes without the rest of its storage, which may be the whole dataset."""
        is_dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
        if not is_dense or value.is_nested or value.untyped_storage().nbytes() <= value.nbytes:
            return NotImplemented
        compact = copy.copy(value)  # with its class and attributes
        compact.data = value.detach().clone()
        return compact.__reduce_ex__(5)
