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

from rainband.v1 import shard_pb2 as pb

# Linux's own numbers. A Python that was built against an old C library, as conda's is, has no
# names for them, and no `os.memfd_create`, whatever the system that it runs on has.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS, _F_SEAL_SHRINK = 1033, 1034, 2
_MAP_FIXED = 0x10
_NAME = re.compile(r"rainband-[0-9a-f]{32}")


def _anonymous_file(name: str) -> int:
    flags = _MFD_CLOEXEC | _MFD_ALLOW_SEALING
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name, flags)
    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    if create is None:
        raise OSError("shared memory needs glibc 2.27 or newer")
    if (descriptor := int(create(name.encode(), flags))) < 0:
        raise OSError(ctypes.get_errno(), "cannot create shared memory")
    return descriptor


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
        name = f"rainband-{secrets.token_hex(16)}"
        descriptor = _anonymous_file(name)
        self._close = weakref.finalize(self, os.close, descriptor)
        os.fchmod(descriptor, 0o600)
        os.posix_fallocate(descriptor, 0, self._size)  # too little memory shows now, not as SIGBUS
        fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK)
        self.offer = pb.Segment(name=name, pid=os.getpid(), descriptor=descriptor)
        return descriptor


def open_segment(offer: pb.Segment, size: int) -> mmap.mmap | None:
    """The server's side. None if it is not there, as when the trainer is on another host."""
    if sys.platform != "linux" or not _NAME.fullmatch(offer.name):
        return None
    path, expected = Path(f"/proc/{offer.pid}/fd/{offer.descriptor}"), f"/memfd:{offer.name} "
    with suppress(OSError, ValueError):
        # The name is checked before opening, since opening a device can have effects, and
        # again afterwards, when it can no longer change.
        if str(path.readlink()).startswith(expected):
            with path.open("r+b") as file:
                ours = str(Path(f"/proc/self/fd/{file.fileno()}").readlink()).startswith(expected)
                if ours and fcntl.fcntl(file, _F_GET_SEALS) & _F_SEAL_SHRINK:
                    return mmap.mmap(file.fileno(), size)
    return None
