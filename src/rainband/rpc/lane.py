"""A lane: a plain TCP connection that carries the messages of one gRPC stream.

gRPC's binding copies each byte several times, holding the interpreter lock. A lane writes from a
tensor's memory and reads into it. The stream still authenticates the caller, hands over the ticket
and the keys, and ends the lane when it ends itself.

The caller dials the server's own port, sends `MARK` and the ticket, and gets `MARK` back. Each
frame is then two little-endian uint32 sizes, a protobuf message, and a chunk's data. With keys,
AES-GCM authenticates the sizes and seals the other two. The nonce counts the key's uses, so a frame
that is altered, replayed or moved does not open, and nor does the one after a frame that is lost.
"""

import itertools
import secrets
import socket
import struct
import weakref
from collections.abc import Callable
from contextlib import suppress

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from rainband.rpc.address import Address
from rainband.rpc.channels import MAX_MESSAGE_BYTES, watch_link
from rainband.v1 import shard_pb2 as pb

MARK = b"\xb1"
"""Neither TLS nor HTTP/2 begins with it."""
TICKET_BYTES = 16
_SIZES = struct.Struct("<II")
_KEY_BYTES, _NONCE_BYTES, _TAG_BYTES = 32, 12, 16
_DIAL_SECONDS = 5.0
_SILENCE = struct.pack("ll", 5, 0)
"""Seconds and microseconds."""

_Bytes = memoryview | bytearray


class Lane:
    """One thread may send while another reads. Both raise OSError once it is of no more use."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connection
        self._on_silence: Callable[[], object] = _nothing
        # Not sooner, or a thread that is about to use it might get another file of that number.
        weakref.finalize(self, connection.close)

    def send(self, message: bytes, data: memoryview) -> None:
        head = _SIZES.pack(len(message), len(data)) + message
        sent = self._socket.sendmsg([head, data])
        for part in (memoryview(head), data):  # a signal may have cut it short
            if sent < len(part):
                self._socket.sendall(part[sent:])
            sent = max(sent - len(part), 0)

    def read_message(self) -> tuple[bytes, int]:
        """Also gives the size of its data, which must be read next unless that is 0."""
        message_size, data_size = _checked(self._read(_SIZES.size))
        return bytes(self._read(message_size)), data_size

    def read_data(self, into: memoryview) -> None:
        self._fill(into)

    def when_silent(self, callback: Callable[[], object]) -> None:
        """A read calls it every few seconds while nothing comes."""
        self._on_silence = callback
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _SILENCE)

    def hang_up(self) -> None:
        """From any thread."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._on_silence = _nothing

    def _read(self, size: int) -> bytearray:
        self._fill(memoryview(data := bytearray(size)))
        return data

    def _fill(self, memory: memoryview) -> None:
        while memory:
            try:
                if not (count := self._socket.recv_into(memory, 0, socket.MSG_WAITALL)):
                    raise ConnectionError("the connection was lost")
                memory = memory[count:]
            except BlockingIOError:
                self._on_silence()


class _Direction:
    """One key, its nonces, and room for what it has sealed."""

    def __init__(self, key: bytes) -> None:
        self.cipher, self._count, self._room = AESGCM(key), itertools.count(), memoryview(b"")

    def nonce(self) -> bytes:
        return next(self._count).to_bytes(_NONCE_BYTES)

    def room(self, size: int) -> memoryview:
        if size > len(self._room):
            self._room = memoryview(bytearray(size))
        return self._room[:size]


class SealedLane(Lane):
    def __init__(self, connection: socket.socket, send_key: bytes, read_key: bytes) -> None:
        super().__init__(connection)
        self._out, self._in = _Direction(send_key), _Direction(read_key)
        self._sealed_data = memoryview(b"")

    def send(self, message: bytes, data: memoryview) -> None:
        out, sizes = self._out, _SIZES.pack(len(message), len(data))
        head = sizes + out.cipher.encrypt(out.nonce(), b"", sizes)
        head += out.cipher.encrypt(out.nonce(), message, None)
        frame = out.room(len(head) + _sealed_size(len(data)))
        frame[: len(head)] = head
        if data:
            out.cipher.encrypt_into(out.nonce(), data, None, frame[len(head) :])
        self._socket.sendall(frame)

    def read_message(self) -> tuple[bytes, int]:
        head = self._read(_SIZES.size + _TAG_BYTES)
        # Before they are believed, or a raised one would have us wait for bytes that never come.
        self._open(head[_SIZES.size :], bytearray(), sizes := head[: _SIZES.size])
        message_size, data_size = _checked(sizes)
        boundary = message_size + _TAG_BYTES
        self._fill(frame := self._in.room(boundary + _sealed_size(data_size)))
        self._sealed_data = frame[boundary:]
        self._open(frame[:boundary], message := bytearray(message_size))
        return bytes(message), data_size

    def read_data(self, into: memoryview) -> None:
        """After an error, the memory holds nothing of use."""
        self._open(self._sealed_data, into)

    def _open(self, sealed: _Bytes, into: _Bytes, in_clear: _Bytes | None = None) -> None:
        try:
            self._in.cipher.decrypt_into(self._in.nonce(), sealed, in_clear, into)
        except InvalidTag:
            raise ConnectionError("a frame was altered on its way") from None


def new_offer(is_sealed: bool) -> pb.Lane:
    up, down = (secrets.token_bytes(_KEY_BYTES if is_sealed else 0) for _ in range(2))
    return pb.Lane(ticket=secrets.token_bytes(TICKET_BYTES), up_key=up, down_key=down)


def accept(connection: socket.socket, offer: pb.Lane) -> Lane:
    """The server's side, for a connection that has shown the offer's ticket."""
    return _lane(connection, offer.down_key, offer.up_key)


def dial(address: Address, offer: pb.Lane) -> Lane | None:
    """None if something in between, such as an HTTP/2 proxy, lets only gRPC through."""
    try:
        connection = socket.create_connection((address.host, address.port), _DIAL_SECONDS)
    except OSError:
        return None
    with suppress(OSError):
        connection.sendall(MARK + offer.ticket)
        if connection.recv(len(MARK)) == MARK:
            # Only this side watches. The server always reads what it is sent, but a trainer whose
            # code holds the interpreter lock does not, and that would look like a dead link.
            watch_link(connection)
            return _lane(connection, offer.up_key, offer.down_key)
    connection.close()
    return None


def _lane(connection: socket.socket, send_key: bytes, read_key: bytes) -> Lane:
    return SealedLane(connection, send_key, read_key) if send_key else Lane(connection)


def _nothing() -> None:
    return


def _checked(sizes: bytearray) -> tuple[int, int]:
    message_size, data_size = _SIZES.unpack(sizes)
    if message_size + data_size > MAX_MESSAGE_BYTES:
        raise ConnectionError("a frame is too large")
    return message_size, data_size


def _sealed_size(data_size: int) -> int:
    return data_size and data_size + _TAG_BYTES
