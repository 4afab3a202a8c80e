"""The GPUs that PyTorch could use here, found without importing it."""

import importlib.util
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

from rainband.errors import SpecError

# In a process of its own, since a process that has started the driver cannot use it after a fork.
_PROBE = """
import ctypes
driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(0)
driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
print(count.value)
"""


@cache
def find_gpus() -> tuple[int, str]:
    """How many there are; and if there are none, why not."""
    torch = importlib.util.find_spec("torch")
    if not (torch and torch.origin and any(Path(torch.origin).parent.glob("lib/*torch_cuda*"))):
        return 0, "the installed PyTorch is a build without CUDA"
    probe = subprocess.run([sys.executable, "-IS", "-c", _PROBE], capture_output=True, check=False)
    if probe.returncode:
        return 0, "the NVIDIA driver is not installed"
    return int(probe.stdout), "the NVIDIA driver sees none; check CUDA_VISIBLE_DEVICES"


def choose_device(wanted: str) -> str:
    """`auto`, `cpu`, `cuda` or `cuda:N`, as the `cpu` or `cuda:N` that it means here."""
    if not (form := re.fullmatch(r"auto|cpu|cuda(?::(\d{1,3}))?", wanted.strip().lower())):
        raise SpecError(f"--device is {wanted!r}; it must be auto, cpu or cuda:N")
    if form[0] == "cpu":
        return "cpu"
    index, (count, why_none) = int(form[1] or 0), find_gpus()
    if index < count:
        return f"cuda:{index}"
    if form[0] == "auto":
        return "cpu"
    found = f"the last GPU here is cuda:{count - 1}" if count else f"there is no GPU: {why_none}"
    raise SpecError(f"--device is {wanted}, but {found}")


def spread_over_gpus(workers: int, gpus_per_worker: int | None) -> tuple[list[str], str | None]:
    """A device for each worker of one machine, and a warning if they have to share."""
    count, why_none = (0, "") if gpus_per_worker == 0 or not workers else find_gpus()
    if not count:
        if gpus_per_worker and workers:
            raise SpecError(f"gpus_per_worker is 1, but there is no GPU: {why_none}")
        return ["cpu"] * workers, None
    warning = f"{workers} workers share {count} GPU{'s' * (count > 1)}, and its memory and time"
    return [f"cuda:{n % count}" for n in range(workers)], warning if workers > count else None


def only_this_gpu(device: str) -> dict[str, str]:
    """The environment in which a process sees `device` alone, as `cuda:0`."""
    if device == "cpu":
        return {}
    index, visible = int(device.removeprefix("cuda:")), os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": visible.split(",")[index].strip() if visible else str(index)}
