"""A TCP proxy on loopback, before servers that use TLS. It can spoil one frame of a sealed lane."""

import socket
import struct
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from rainband.rpc.lane import MARK, TICKET_BYTES

UP, DOWN = "up", "down"
SIZES, TAG_BYTES = struct.Struct("<II"), 16


@dataclass(eq=False)
class Connection:
    is_lane: bool
    caller_port: int
    carried: Counter = field(default_factory=Counter)
    """Bytes, by direction."""


class Frame(NamedTuple):
    connection: Connection
    direction: str
    data_size: int
    raw: bytes


@dataclass
class Fault:
    """Strikes once, after it has spared so many of the frames that it `suits`.

    `spoil` gives the bytes to pass on in place of the frame's. With `cuts`, the lane ends there.
    """

    suits: Callable[[Frame], bool]
    spoil: Callable[[bytes], bytes]
    cuts: bool = False
    spares: int = 0
    lanes_before: int | None = None
    """How many had been dialled when it struck."""

    @property
    def has_struck(self):
        return self.lanes_before is not None


def flipped(raw, position, bit=0x40):
    changed = bytearray(raw)
    changed[position] ^= bit
    return bytes(changed)


class Proxy:
    def __init__(self):
        self._lock, self._sockets = threading.Lock(), set()
        self.targets = {}
        """The loopback port that each of its addresses leads to."""
        self.reset()

    def reset(self):
        """Forgets the connections so far, and lets everything through."""
        self.connections, self.fault, self.admits_lanes = [], None, True

    def close(self):
        _hang_up(*self._sockets.copy())

    def listen(self):
        """Gives a new address, which needs a target before anyone calls it."""
        listener = socket.create_server(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        self._sockets.add(listener)
        _start(self._accept, listener, address)
        return address

    @property
    def lanes(self):
        """Also those that it turned away."""
        return [each for each in self.connections if each.is_lane]

    def lane_bytes(self, direction):
        return sum(each.carried[direction] for each in self.lanes)

    def grpc_bytes(self, direction):
        return sum(each.carried[direction] for each in self.connections if not each.is_lane)

    def _accept(self, listener, address):
        with listener, suppress(OSError):
            while True:
                caller, (_, port) = listener.accept()
                _start(self._serve, caller, port, address)

    def _serve(self, caller, port, address):
        with caller, socket.socket() as server, suppress(OSError):
            connection = Connection(caller.recv(1, socket.MSG_PEEK) == MARK, port)
            self.connections.append(connection)
            if connection.is_lane and not self.admits_lanes:
                return
            server.connect(("127.0.0.1", self.targets[address]))
            for each in (caller, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets |= {caller, server}
            back = _start(self._pump, connection, DOWN, server, caller)
            self._pump(connection, UP, caller, server)
            back.join()
            self._sockets -= {caller, server}

    def _pump(self, connection, direction, source, target):
        pieces = self._frames(connection, direction, source) if connection.is_lane else _any(source)
        with suppress(OSError):
            for piece in pieces:
                connection.carried[direction] += len(piece)
                target.sendall(piece)
        _hang_up(source, target)

    def _frames(self, connection, direction, source):
        yield _exactly(source, len(MARK) + (TICKET_BYTES if direction == UP else 0))
        while True:
            message_size, data_size = SIZES.unpack(head := _exactly(source, SIZES.size))
            rest = message_size + 2 * TAG_BYTES + (data_size and data_size + TAG_BYTES)
            frame = Frame(connection, direction, data_size, head + _exactly(source, rest))
            fault = self._fault_for(frame)
            yield fault.spoil(frame.raw) if fault else frame.raw
            if fault and fault.cuts:
                return

    def _fault_for(self, frame):
        with self._lock:
            fault = self.fault
            if fault is None or fault.has_struck or not fault.suits(frame):
                return None
            if fault.spares:
                fault.spares -= 1
                return None
            fault.lanes_before = len(self.lanes)
            return fault


def _any(source):
    return iter(lambda: source.recv(1 << 20), b"")


def _exactly(source, size):
    data = b""
    while len(data) < size:
        if not (more := source.recv(size - len(data), socket.MSG_WAITALL)):
            raise ConnectionError
        data += more
    return data


def _hang_up(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


def _start(work, *arguments):
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread
