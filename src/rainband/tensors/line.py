"""The signalling half of the shared-memory transport: a Unix socket for a stream's messages.

With the tensors in shared memory, a turn is one small message each way, and passing those through
gRPC's threads costs more than the update of a small model. The messages are the same, and the gRPC
stream still opens, authenticates and ends the session.
"""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress

from rainband.rpc.channels import MAX_MESSAGE_BYTES
from rainband.tensors.shared_memory import NAME, new_name
from rainband.v1.shard_pb2 import Doorbell

_LENGTH = struct.Struct("<I")
_CREDENTIALS = struct.Struct("iII")
_CONNECT_SECONDS = 1.0


class Line:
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
        self.offer = Doorbell(name=new_name(), pid=os.getpid())
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(f"\0{self.offer.name}")
        self._socket.listen()
        self._socket.settimeout(_CONNECT_SECONDS)

    def accept(self, pid: int) -> Line:
        """Once the server with this process id has said that it is connected."""
        while True:
            connection, _ = self._socket.accept()
            if _is_from(connection, pid):
                return Line(connection)
            connection.close()

    def close(self) -> None:
        self._socket.close()


def dial(offer: Doorbell) -> Line | None:
    """The server's side. None if the trainer is not there, as in another network namespace."""
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(_CONNECT_SECONDS)
    with suppress(OSError):
        if NAME.fullmatch(offer.name):
            connection.connect(f"\0{offer.name}")
            if _is_from(connection, offer.pid):
                return Line(connection)
    connection.close()
    return None


def _is_from(connection: socket.socket, pid: int) -> bool:
    """Any user can see an abstract name, so each side checks that the other is who it said."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(credentials)[:2] == (pid, os.geteuid())
