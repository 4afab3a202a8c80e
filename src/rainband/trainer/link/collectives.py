"""Sums and broadcasts among a group's processes: by NCCL on GPUs, and by gloo on CPUs.

They run in a thread of their own. So they overlap the backward pass, and the head can stop waiting
for one that a dead follower will never finish. The user's own `torch.distributed` is left alone.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from rainband.trainer.device.device import Device
from rainband.trainer.link.crew import POLL_SECONDS, Crew, Dissolved

_FROM_HEAD, _TO_HEAD = c10d.BroadcastOptions(), c10d.ReduceOptions()
_NEVER = timedelta(days=20)
"""The head's own watch over its followers ends a wait."""
_FAILING_SECONDS = 5.0
_DEATH_SECONDS = 1.0
"""Within which that watch bears out an error that a follower's death has caused."""


class Collectives:
    def __init__(self, crew: Crew, device: Device) -> None:
        self.crew, self.device = crew, device
        self._tasks: SimpleQueue[tuple[Callable[[], object], Future[None]]] = SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    def start(self, task: Callable[[], object]) -> Future[None]:
        self._tasks.put((task, future := Future[None]()))
        return future

    def finish(self, future: Future[None]) -> bool:
        """False if the group has dissolved."""
        crew = self.crew
        with crew.awaiting():
            while not (crew.is_dissolved or wait([future], POLL_SECONDS).done):
                pass
        if not crew.is_dissolved and future.exception():
            crew.dissolution.wait(_DEATH_SECONDS)
        if not crew.is_dissolved:
            future.result()
            return True
        # With the followers gone, it either fails, or waits at the rendezvous and writes nothing.
        wait([future], _FAILING_SECONDS)
        return False

    def share(self, *tensors: Tensor) -> bool:
        """Gives the followers the head's values, which are contiguous. False as in `finish`."""
        are_ready = self.device.mark()

        def broadcast() -> None:
            are_ready()
            with self.device.apart():
                for tensor in (each for each in tensors if each.numel()):
                    self.broadcast(tensor)

        return not self.crew.is_dissolved and self.finish(self.start(broadcast))

    def meet(self) -> None:
        """For a task. On GPUs, it waits on the host until all the processes have come here."""
        if self.device.staged:
            self._gloo.barrier().wait()

    def broadcast(self, tensor: Tensor) -> None:
        """For a task."""
        self._backend.broadcast([tensor.view(-1).view(torch.uint8)], _FROM_HEAD).wait()

    def add_up(self, tensor: Tensor, is_for_all: bool) -> None:
        """For a task. In place, for all processes or only for the head."""
        if self.crew.is_dissolved:
            raise Dissolved
        values = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        backend = self._backend
        (backend.allreduce([values]) if is_for_all else backend.reduce([values], _TO_HEAD)).wait()

    @property
    def _backend(self) -> Any:
        return self._nccl if self.device.torch.type == "cuda" else self._gloo

    @cached_property
    def _gloo(self) -> Any:
        kind = vars(c10d)["ProcessGroupGloo"]
        options = kind._Options()
        options._devices = [kind.create_device(hostname="127.0.0.1")]
        return self._open(kind, options)

    @cached_property
    def _nccl(self) -> Any:
        kind = vars(c10d)["ProcessGroupNCCL"]
        backend = self._open(kind, kind.Options())
        threading.Thread(target=self._abort_once_dissolved, args=[backend], daemon=True).start()
        return backend

    def _open(self, kind: Any, options: Any) -> Any:
        crew = self.crew
        store = c10d.FileStore(f"{crew.meeting}-{kind.__name__}", crew.size)
        store.set_timeout(_NEVER)
        options._timeout = _NEVER
        return kind(store, crew.rank, crew.size, options)

    def _abort_once_dissolved(self, backend: Any) -> None:
        """A kernel that awaits a dead peer holds up whoever synchronizes the GPU, as an allocation
        may. So this cannot be left to the thread that trains."""
        self.crew.dissolution.wait()
        with suppress(RuntimeError):
            backend.abort()

    def _work(self) -> None:
        while True:
            task, future = self._tasks.get()
            try:
                task()
                future.set_result(None)
            except Exception as error:
                future.set_exception(error)
