"""Memory that a trainer shares with the servers on its host.

A segment is an anonymous file (`memfd_create`), which a server opens through the trainer's entry
in /proc. So only the same user can reach it, it needs no room in /dev/shm, and the kernel frees it
with its last process, however that ends.
"""

import ctypes
import fcntl
import mmap
import os
import re
import secrets
import sys
import weakref
from contextlib import suppress
from pathlib import Path

from rainband.v1.shard_pb2 import Segment as Offer

_MAP_FIXED = 0x10
NAME = re.compile(r"rainband-[0-9a-f]{32}")


def new_name() -> str:
    return f"rainband-{secrets.token_hex(16)}"


class Segment:
    """The trainer's side. Raises OSError where the system has no such files."""

    def __init__(self, size: int) -> None:
        self._size = size
        descriptor = self._create()
        self.memory = mmap.mmap(descriptor, size)

    def renew(self) -> None:
        """Puts new, zeroed pages at the same address, out of the reach of earlier servers."""
        close_old = self._close
        descriptor = self._create()
        address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        remap = ctypes.CDLL(None, use_errno=True).mmap
        remap.restype = ctypes.c_void_p
        remap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        if remap(address, self._size, access, flags, descriptor, 0) != address:
            raise OSError(ctypes.get_errno(), "cannot map shared memory")
        close_old()

    def _create(self) -> int:
        if sys.platform != "linux":
            raise OSError("shared memory needs Linux")
        name = new_name()
        descriptor = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        self._close = weakref.finalize(self, os.close, descriptor)
        os.fchmod(descriptor, 0o600)
        os.posix_fallocate(descriptor, 0, self._size)  # too little memory shows now, not as SIGBUS
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        self.offer = Offer(name=name, pid=os.getpid(), descriptor=descriptor)
        return descriptor


def open_segment(offer: Offer, size: int) -> mmap.mmap | None:
    """The server's side. None if it is not there, as when the trainer is on another host."""
    if sys.platform != "linux" or not NAME.fullmatch(offer.name):
        return None
    path, expected = Path(f"/proc/{offer.pid}/fd/{offer.descriptor}"), f"/memfd:{offer.name} "
    with suppress(OSError, ValueError):
        # The name is checked before opening, since opening a device can have effects, and
        # again afterwards, when it can no longer change.
        if str(path.readlink()).startswith(expected):
            with path.open("r+b") as file:
                ours = str(Path(f"/proc/self/fd/{file.fileno()}").readlink()).startswith(expected)
                if ours and fcntl.fcntl(file, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
                    return mmap.mmap(file.fileno(), size)
    return None
