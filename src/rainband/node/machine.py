"""What this process finds on its machine and may use of it, and how its memory is managed."""

import ctypes
import gc
import importlib
import importlib.metadata
import importlib.util
import os
import platform
import socket
import sys
import uuid
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
from packaging.utils import canonicalize_name

from rainband.errors import SpecError
from rainband.job.release import VERSION
from rainband.text import encodable
from rainband.v1.control_pb2 import ROLE_WORKER, Node, Role

_CGROUPS = Path("/sys/fs/cgroup")


def describe_node(role: Role.ValueType, name: str | None) -> Node:
    # Processes compete for CPUs if they run on the same ones and under the same quota.
    quota = _cpu_quota(_CGROUPS)
    limited_by = (socket.gethostname(), quota) if quota else None
    return Node(
        id=uuid.uuid4().hex,
        name=encodable(name or f"{socket.gethostname()}-{os.getpid()}"),
        role=role,
        cpus=available_cpus(),
        cpu_pool=f"{zlib.crc32(repr(((_machine(), _affinity()), limited_by)).encode()):08x}",
        host=host_id(),
        device_pool=_device_pool() if role == ROLE_WORKER else "",
        memory=available_memory(),
        version=VERSION,
        python=platform.python_version(),
        torch=installed_packages(name="torch").get("torch", ""),
        packages=installed_packages() if role == ROLE_WORKER else {},
    )


def host_id() -> str:
    """A container with a network of its own is another host."""
    return f"{zlib.crc32(repr((_machine(), _network())).encode()):08x}"


def _device_pool() -> str:
    """A container has devices of its own, even where it shares the host's network.

    Slurm shares /dev, but may let each task open only its own GPUs, and number those from 0.
    """
    gpus = sorted(p.name for p in Path("/dev").glob("nvidia[0-9]*") if os.access(p, os.W_OK))
    container = Path("/dev").stat().st_dev
    return f"{zlib.crc32(repr((host_id(), container, gpus, os.getuid())).encode()):08x}"


def _machine() -> str:
    return _text(Path("/proc/sys/kernel/random/boot_id")) or socket.gethostname()


def installed_packages(name: str | None = None) -> dict[str, str]:
    """Versions by normalized name, from what pip has recorded, so that none is imported."""
    found = {"rainband": VERSION}
    for distribution in importlib.metadata.distributions(name=name):
        with suppress(OSError, ValueError, TypeError):  # what a broken install has left
            about = distribution.metadata
            if "Name" in about and "Version" in about:  # of two, imports find the first
                found.setdefault(canonicalize_name(about["Name"]), about["Version"])
    return found


def available_cpus(cgroups: Path = _CGROUPS) -> int:
    cpus = len(_affinity())
    quota = _cpu_quota(cgroups)
    return cpus if quota is None else max(1, min(cpus, int(quota[0])))


def available_memory(cgroups: Path = _CGROUPS) -> int:
    files = [folder / "memory.max" for folder in _own_cgroups(cgroups, "")]
    files += [folder / "memory.limit_in_bytes" for folder in _own_cgroups(cgroups, "memory")]
    limits = [int(text) for file in files if (text := _text(file)).isdigit()]
    return min([psutil.virtual_memory().total, *limits])


def keep_freed_memory() -> None:
    """Stops glibc from handing large blocks back to the kernel between uses.

    Chunks and gradients are freed and allocated again every step, and faulting their pages in
    each time costs more than filling them.
    """
    if sys.platform == "linux":
        with suppress(AttributeError):  # another C library
            mallopt = ctypes.CDLL(None).mallopt
            trim_threshold, top_pad, mmap_threshold = -1, -2, -3
            mallopt(trim_threshold, 1 << 30)
            mallopt(top_pad, 64 << 20)
            mallopt(mmap_threshold, 32 << 20)  # the most that it accepts


def give_back_freed_memory() -> None:
    """After something large that happens rarely, whose blocks other threads could never use."""
    if sys.platform == "linux":
        with suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)


def ask_for_huge_pages() -> None:
    """Before torch is imported. Lookups in a large table are otherwise mostly TLB misses."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def _network() -> str:
    return Path("/proc/self/ns/net").resolve().name


def _affinity() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def _cpu_quota(cgroups: Path) -> tuple[float, str] | None:
    """The tightest limit above this process, in CPUs, and the cgroup or Slurm job that sets it."""
    found = [(_text(f / "cpu.max").split(), f) for f in _own_cgroups(cgroups, "")]
    found += [
        ([_text(f / "cpu.cfs_quota_us"), _text(f / "cpu.cfs_period_us")], f)
        for f in _own_cgroups(cgroups, "cpu")
    ]
    quotas = [
        (int(fields[0]) / int(fields[1]), str(folder))
        for fields, folder in found
        if len(fields) == 2 and all(field.isdigit() for field in fields)
    ]
    # Not every Slurm confines a job. This count is for all of its tasks on the node together.
    allotted = os.environ.get("SLURM_CPUS_ON_NODE", "")
    if allotted.isdecimal() and int(allotted) < len(_affinity()):
        quotas.append((int(allotted), f"job {os.environ.get('SLURM_JOB_ID')}"))
    return min(quotas, default=None)


def _own_cgroups(cgroups: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it. Version 2 has the controller ""."""
    own = Path()
    for line in _text(Path("/proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
    for folder in (own, *own.parents):
        yield cgroups / controller / folder


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def import_for_good(*modules: str) -> None:
    """Hides them from the garbage collector, which otherwise takes a third of torch's import,
    walks all of it at each full collection, and so copies it in every forked child."""
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()


def require_linux(what: str) -> None:
    if not hasattr(os, "waitid"):  # other systems that have it are free to try
        raise SpecError(
            f"{what} needs Linux, as in WSL or a container; "
            "this system can only be a cluster's client, with --address"
        )


def require_extra(package: str, feature: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise SpecError(f"{feature} needs {package} beside the coordinator: pip install {package}")
