"""A lane: a plain TCP connection that carries the messages of one gRPC stream.

gRPC's binding copies each byte several times, holding the interpreter lock. A lane writes from a
tensor's memory and reads into it. The stream still authenticates the caller, hands over the ticket
and the keys, and ends the lane when it ends itself.

The caller dials the server's own port, sends `MARK` and the ticket, and gets `MARK` back. Each
frame is then two little-endian uint32 sizes, a protobuf message, and a chunk's data. With keys, the
message and the data are each sealed by AES-GCM, which authenticates the sizes too. The nonce counts
what that key has sealed, so a frame that is altered, replayed, dropped or moved does not open.
"""

import itertools
import secrets
import socket
import struct
import weakref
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


class Lane:
    """One thread may send while another reads. Both raise OSError once it is of no more use."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connection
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
        message_size, data_size = self._read_sizes()
        self._fill(memoryview(message := bytearray(message_size)))
        return bytes(message), data_size

    def read_data(self, into: memoryview) -> None:
        self._fill(into)

    def hang_up(self) -> None:
        """From any thread."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _read_sizes(self) -> tuple[int, int]:
        self._fill(memoryview(head := bytearray(_SIZES.size)))
        message_size, data_size = _SIZES.unpack(head)
        if message_size + data_size > MAX_MESSAGE_BYTES:
            raise ConnectionError("a frame is too large")
        return message_size, data_size

    def _fill(self, memory: memoryview) -> None:
        while memory:
            if not (count := self._socket.recv_into(memory, 0, socket.MSG_WAITALL)):
                raise ConnectionError("the connection was lost")
            memory = memory[count:]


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
        self._sizes, self._sealed_data = b"", memoryview(b"")

    def send(self, message: bytes, data: memoryview) -> None:
        out, sizes = self._out, _SIZES.pack(len(message), len(data))
        head = sizes + out.cipher.encrypt(out.nonce(), message, sizes)
        frame = out.room(len(head) + _sealed_size(len(data)))
        frame[: len(head)] = head
        if data:
            out.cipher.encrypt_into(out.nonce(), data, sizes, frame[len(head) :])
        self._socket.sendall(frame)

    def read_message(self) -> tuple[bytes, int]:
        message_size, data_size = self._read_sizes()
        self._sizes, boundary = _SIZES.pack(message_size, data_size), message_size + _TAG_BYTES
        self._fill(frame := self._in.room(boundary + _sealed_size(data_size)))
        self._sealed_data = frame[boundary:]
        self._open(frame[:boundary], memoryview(message := bytearray(message_size)))
        return bytes(message), data_size

    def read_data(self, into: memoryview) -> None:
        """After an error, the memory holds nothing of use."""
        self._open(self._sealed_data, into)

    def _open(self, sealed: memoryview, into: memoryview) -> None:
        try:
            self._in.cipher.decrypt_into(self._in.nonce(), sealed, self._sizes, into)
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


def _sealed_size(data_size: int) -> int:
    return data_size and data_size + _TAG_BYTES
