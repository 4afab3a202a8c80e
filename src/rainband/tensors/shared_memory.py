"""Memory that a trainer shares with the servers on its host, and the doorbell that goes with it.

A segment is an anonymous file (`memfd_create`), which a server opens through the trainer's entry
in /proc. So only the same user can reach it, it needs no room in /dev/shm, and the kernel frees it
with its last process, however that ends.

With the tensors in shared memory, a turn is one small message each way, and passing those through
gRPC's threads costs more than the update of a small model. So they move to the doorbell, a Unix
socket. The messages are the same, and the gRPC stream still opens, authenticates and ends the
session.
"""

import ctypes
import fcntl
import mmap
import os
import re
import secrets
import socket
import struct
import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rainband.rpc.channels import MAX_MESSAGE_BYTES
from rainband.v1 import shard_pb2 as pb

# Linux's own numbers. A Python that was built against an old C library, as conda's is, has no
# names for them, and no `os.memfd_create`, whatever the system that it runs on has.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS, _F_SEAL_SHRINK = 1033, 1034, 2
_MAP_FIXED = 0x10
_LENGTH = struct.Struct("<I")
_CREDENTIALS = struct.Struct("iII")
_CONNECT_SECONDS = 1.0
_NAME = re.compile(r"rainband-[0-9a-f]{32}")


def _new_name() -> str:
    return f"rainband-{secrets.token_hex(16)}"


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
        name = _new_name()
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


class Doorbell:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        self._socket = connection

    def send(self, frame: bytes) -> None:
        """A failure shows at the next read."""
        with suppress(OSError):
            self._socket.sendall(_LENGTH.pack(len(frame)) + frame)

    def frames(self) -> Iterator[bytes]:
        """Ends when either side hangs up."""
        with suppress(OSError), self._socket, self._socket.makefile("rb") as reader:
            while len(head := reader.read(_LENGTH.size)) == _LENGTH.size:
                (length,) = _LENGTH.unpack(head)
                if length > MAX_MESSAGE_BYTES or len(frame := reader.read(length)) < length:
                    return
                yield frame

    def hang_up(self) -> None:
        """From any thread."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


class Listener:
    """The trainer's side. Its name is abstract, so it leaves no file behind."""

    def __init__(self) -> None:
        self.offer = pb.Doorbell(name=_new_name(), pid=os.getpid())
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(f"\0{self.offer.name}")
        self._socket.listen()
        self._socket.settimeout(_CONNECT_SECONDS)

    def accept(self, pid: int) -> Doorbell:
        """Once the server with this process id has said that it is connected."""
        while True:
            connection, _ = self._socket.accept()
            if _is_from(connection, pid):
                return Doorbell(connection)
            connection.close()

    def close(self) -> None:
        self._socket.close()


def dial(offer: pb.Doorbell) -> Doorbell | None:
    """The server's side. None if the trainer is not there, as in another network namespace."""
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(_CONNECT_SECONDS)
    with suppress(OSError):
        if _NAME.fullmatch(offer.name):
            connection.connect(f"\0{offer.name}")
            if _is_from(connection, offer.pid):
                return Doorbell(connection)
    connection.close()
    return None


def _is_from(connection: socket.socket, pid: int) -> bool:
    """Any user can see an abstract name, so each side checks that the other is who it said."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(credentials)[:2] == (pid, os.geteuid())
