"""Processes that load batches beside the trainer, for `loader_workers`."""

import multiprocessing
import pickle
import signal
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

import torch

_load: Callable[[int], Any]


class Loaders:
    """They are forked, so the dataset need not be picklable. Start them before any channel."""

    def __init__(self, load: Callable[[int], Any], count: int) -> None:
        context = multiprocessing.get_context("fork")
        self._pool = ProcessPoolExecutor(count, context, _prepare, (load,))
        self._pool.submit(int).result()  # the pool forks at its first task

    def start(self, batch: int) -> Future[bytes]:
        return self._pool.submit(_load_as_bytes, batch)

    @staticmethod
    def finish(started: Future[bytes]) -> Any:
        return pickle.loads(started.result())  # noqa: S301 - from our own child, as in DataLoader


def _prepare(load: Callable[[int], Any]) -> None:
    global _load
    _load = load
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the trainer finishes its work in hand first
    torch.set_num_threads(1)


def _load_as_bytes(batch: int) -> bytes:
    # Left to the pool, tensors would go through /dev/shm, which containers keep small.
    return pickle.dumps(_load(batch), protocol=5)
