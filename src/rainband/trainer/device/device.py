"""Where a trainer computes, and how bytes get between there and the host's memory."""

import threading
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

from rainband.errors import ModelError, RainbandError
from rainband.trainer.device.kernels.choice import is_interpreted, kernels_for

Number = Tensor | float
Arrival = Callable[[], Tensor]
"""Waits for a copy to the host, and gives it. Any thread may call it."""

STAGED_BUCKET_BYTES = 24 << 20  # a kernel on less ends sooner than the next can be launched


class Device:
    """The CPU, where nothing needs to move."""

    def __init__(self, name: str = "cpu", staged: bool = False) -> None:
        self.torch = torch.device(name)
        self.kernels = kernels_for(self.torch)
        self.staged = staged
        """Whether a buffer has a second copy on the host, for the network to use."""
        self.bucket_bytes = STAGED_BUCKET_BYTES if staged else 0
        """What is worth copying or coding at once. On a CPU, what stays in the cache is best."""

    def holds(self, value: object) -> bool:
        """Whether to look at it would make the host wait."""
        return self.staged and isinstance(value, Tensor) and value.device.type == self.torch.type

    def fetch(self, numbers: Sequence[Number]) -> Callable[[], list[float]]:
        """Starts one copy of them all. The function waits for it, in any thread."""
        held = [torch.as_tensor(n).double().reshape(()) for n in numbers if self.holds(n)]
        arrival = self.download(torch.stack(held).view(torch.uint8)) if held else None

        def read() -> list[float]:
            values = iter(arrival().view(torch.float64).tolist() if arrival else ())
            return [next(values) if self.holds(n) else float(n) for n in numbers]

        return read

    def empty_bytes(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.torch)

    def host_bytes(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu")

    def pin(self, host: Tensor) -> Callable[[], object]:
        """For memory that `host_bytes` did not make. Gives the function that undoes it."""
        return lambda: None

    def download(self, source: Tensor, host: Tensor | None = None) -> Arrival:
        """Starts a copy of the bytes as the work queued so far will leave them."""
        target = host.copy_(source) if self.staged and host is not None else source
        return lambda: target

    def upload(self, host: Tensor, target: Tensor | None = None) -> Tensor:
        """To be called while `uploading`."""
        if target is None:
            return host.to(self.torch, non_blocking=True)
        return target.copy_(host, non_blocking=True)

    @contextmanager
    def uploading(self) -> Iterator[None]:
        """Copies and kernels inside follow the work queued so far, and overlap what follows."""
        yield

    def await_uploads(self) -> None:
        return

    def mark(self) -> Callable[[], object]:
        """Gives the function that waits, in any thread, for the work queued so far."""
        return lambda: None

    @contextmanager
    def apart(self) -> Iterator[None]:
        """For another thread. Its work inside waits for no other, and has ended after the block."""
        yield

    def place(self, batch: Any) -> Any:
        return batch


class Gpu(Device):
    """Transfers go through pinned memory, on a stream each way, so they overlap compute."""

    def __init__(self, name: str = "cuda:0") -> None:
        """An agent lets its trainers see only their own."""
        if not torch.cuda.is_available():
            raise RainbandError(
                f"this worker has a GPU, but PyTorch {torch.__version__} cannot use it; "
                "check the driver, or start the worker with --device cpu"
            )
        super().__init__(name, staged=True)
        torch.cuda.set_device(self.torch)
        self._downloads, self._uploads = (torch.cuda.Stream(self.torch) for _ in range(2))
        self._apart = threading.local()

    def host_bytes(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=size > 0)

    def pin(self, host: Tensor) -> Callable[[], object]:
        runtime = torch.cuda.cudart()
        if int(runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 0)) == 0:
            return lambda: runtime.cudaHostUnregister(host.data_ptr())
        # Copies still work, only slower. The next launch reports the error once, so make one.
        with suppress(RuntimeError):
            torch.ones(1, device=self.torch)
        return lambda: None

    def download(self, source: Tensor, host: Tensor | None = None) -> Arrival:
        target = self.host_bytes(len(source)) if host is None else host
        self._downloads.wait_stream(torch.cuda.current_stream(self.torch))
        with torch.cuda.stream(self._downloads):
            target.copy_(source, non_blocking=True)
        source.record_stream(self._downloads)
        copied = _event_on(self._downloads)

        def arrival() -> Tensor:
            copied.synchronize()
            return target

        return arrival

    @contextmanager
    def uploading(self) -> Iterator[None]:
        self._uploads.wait_stream(torch.cuda.current_stream(self.torch))
        with torch.cuda.stream(self._uploads):
            yield

    def await_uploads(self) -> None:
        _event_on(self._uploads).synchronize()

    def mark(self) -> Callable[[], object]:
        return _event_on(torch.cuda.current_stream(self.torch)).synchronize

    @contextmanager
    def apart(self) -> Iterator[None]:
        if not hasattr(self._apart, "stream"):
            self._apart.stream = torch.cuda.Stream(self.torch)
        with torch.cuda.stream(self._apart.stream):
            yield
        _event_on(self._apart.stream).synchronize()

    def place(self, batch: Any) -> Any:
        def move(tensor: Tensor) -> Tensor:
            pinnable = tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested
            return (tensor.pin_memory() if pinnable else tensor).to(self.torch, non_blocking=True)

        return map_batch(batch, move, lambda other: other.to(self.torch))


def _event_on(stream: torch.cuda.Stream) -> torch.cuda.Event:
    """A thread that waits for it sleeps, where it would otherwise spin on a core."""
    event = torch.cuda.Event(blocking=True)
    event.record(stream)
    return event


def open_device(has_gpu: bool) -> Device:
    # Under Triton's interpreter the CPU stands in for a GPU, staging included.
    return Gpu() if has_gpu else Device(staged=is_interpreted())


def device_of(model: nn.Module) -> Device:
    places = {parameter.device for parameter in model.parameters()} or {torch.device("cpu")}
    if len(places) > 1 or (place := places.pop()).type not in ("cpu", "cuda"):
        names = " and ".join(sorted({str(p.device) for p in model.parameters()}))
        raise ModelError(f"the model is on {names}; it must be on the CPU or on one CUDA device")
    return Gpu(str(place)) if place.type == "cuda" else open_device(False)


def map_batch(
    batch: Any, move: Callable[[Tensor], Tensor], move_other: Callable[[Any], Any]
) -> Any:
    """Keeps the batch's structure. `move_other` gets objects with a `to` method of their own."""
    if isinstance(batch, Tensor):
        return move(batch)
    if isinstance(batch, Mapping):
        moved = copy(batch) if isinstance(batch, MutableMapping) else {}
        moved.update({key: map_batch(value, move, move_other) for key, value in batch.items()})
        return moved
    if callable(getattr(batch, "to", None)):
        return move_other(batch)
    if isinstance(batch, list | tuple):
        items = [map_batch(item, move, move_other) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch
