"""The GPUs that PyTorch could use here, found without importing it."""

import importlib.util
import os
import re
import subprocess
import sys
from dataclasses import dataclass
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
_VISIBLE = "CUDA_VISIBLE_DEVICES"
# `nvidia-smi -L` has a line for each GPU, and under it one for each of its MIG instances.
_LISTED = re.compile(r"^\s*(?:GPU (\d+):|MIG ).*\(UUID: ([^)\s]+)\)", re.MULTILINE)
_SMI_SECONDS = 30.0


@dataclass(frozen=True)
class _Gpu:
    index: str
    uuid: str
    instances: list[str]
    is_in_mig_mode: bool

    @property
    def devices(self) -> list[str]:
        return self.instances if self.instances or self.is_in_mig_mode else [self.uuid]


def find_gpus() -> tuple[int, str]:
    """How many there are, with each MIG instance as one; and if there are none, why not."""
    count, why_none = _ask_driver()
    return count and (len(_uuids_under_mig()) or count), why_none


@cache
def _ask_driver() -> tuple[int, str]:
    torch = importlib.util.find_spec("torch")
    if not (torch and torch.origin and any(Path(torch.origin).parent.glob("lib/*torch_cuda*"))):
        return 0, "the installed PyTorch is a build without CUDA"
    probe = subprocess.run([sys.executable, "-IS", "-c", _PROBE], capture_output=True, check=False)
    if probe.returncode:
        return 0, "the NVIDIA driver is not installed"
    return int(probe.stdout), "the NVIDIA driver sees none; check CUDA_VISIBLE_DEVICES"


@cache
def _uuids_under_mig() -> list[str]:
    """Of the visible instances and whole GPUs. Empty on a machine that has no MIG instance.

    CUDA shows a process only one instance, and then no whole GPU, so its own count is too low.
    """
    listed = _LISTED.findall(_nvidia_smi("-L"))
    if all(index for index, _ in listed):
        return []
    # A GPU in MIG mode is of no use as a whole, even while it has no instance.
    modes = _nvidia_smi("--query-gpu=uuid,mig.mode.current", "--format=csv,noheader")
    divided = re.findall(r"(\S+), Enabled", modes)
    gpus: list[_Gpu] = []
    for index, uuid in listed:
        if index:
            gpus.append(_Gpu(index, uuid, [], uuid in divided))
        elif gpus:
            gpus[-1].instances.append(uuid)
    if _VISIBLE not in os.environ:
        return [uuid for gpu in gpus for uuid in gpu.devices]
    meanings = {name: gpu.devices for gpu in gpus for name in (gpu.index, gpu.uuid)}
    meanings |= {uuid: [uuid] for gpu in gpus for uuid in gpu.instances}
    visible: list[str] = []
    for entry in map(str.strip, os.environ[_VISIBLE].split(",")):
        # As in CUDA, a UUID may be cut short, and the first entry that names nothing is the end.
        is_uuid = entry.startswith(("GPU-", "MIG-"))
        names = [name for name in meanings if is_uuid and name.startswith(entry)]
        if (name := names[0] if len(names) == 1 else entry) not in meanings:
            break
        visible += meanings[name]
    return list(dict.fromkeys(visible))


def _nvidia_smi(*arguments: str) -> str:
    """What it prints, even if it fails: it does so when one GPU of several is broken."""
    command = ["nvidia-smi", *arguments]
    try:
        done = subprocess.run(command, capture_output=True, check=False, timeout=_SMI_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace")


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


def spread_over_gpus(workers: int, gpus_per_worker: object) -> tuple[list[str], str | None]:
    """A device for each worker of one machine, and a warning if they have to share."""
    count, why_none = (0, "") if gpus_per_worker == 0 or not workers else find_gpus()
    if not count:
        if gpus_per_worker and workers:
            raise SpecError(
                f"gpus_per_worker is {gpus_per_worker}, but there is no GPU: {why_none}"
            )
        return ["cpu"] * workers, None
    if gpus_per_worker not in (None, 1) and workers > count:
        raise SpecError(
            f"with gpus_per_worker {gpus_per_worker}, {workers} processes need a GPU each, and "
            f"this machine has {count}; ask for fewer, or let them share with processes_per_worker "
            "in its place"
        )
    warning = f"{workers} workers share {count} GPU{'s' * (count > 1)}, and its memory and time"
    return [f"cuda:{n % count}" for n in range(workers)], warning if workers > count else None


def only_this_gpu(device: str) -> dict[str, str]:
    """The environment in which a process sees `device` alone, as `cuda:0`; for `cpu`, no GPU.

    Libraries act on the GPUs that they see: transformers multiplies a Trainer's batch by them.
    """
    if device == "cpu":
        return {_VISIBLE: ""}
    index, visible = int(device.removeprefix("cuda:")), os.environ.get(_VISIBLE)
    if uuids := _uuids_under_mig():
        return {_VISIBLE: uuids[index]}
    return {_VISIBLE: visible.split(",")[index].strip() if visible else str(index)}
