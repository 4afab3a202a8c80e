"""A server's one TCP port, which lanes and gRPC share.

gRPC cannot be handed a connection. So it listens on a Unix socket, and each connection that does
not begin as a lane does is relayed there byte for byte, TLS included. One thread does all of that,
so a caller that says nothing costs next to nothing.
"""

import asyncio
import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import grpc

from rainband.rpc import lane
from rainband.rpc.address import Address
from rainband.rpc.channels import CHUNK_BYTES, add_port, listen, watch_link
from rainband.security import Security
from rainband.v1 import shard_pb2 as pb

_GREETING_SECONDS = 30.0
_PAUSE_SECONDS = 0.1


@dataclass
class Ticket:
    offer: pb.Lane
    connection: socket.socket | None = None
    """Set before its caller is answered."""

    def redeem(self) -> lane.Lane | None:
        connection, self.connection = self.connection, None
        return lane.accept(connection, self.offer) if connection else None


class Port:
    def __init__(self, server: grpc.Server, address: Address, security: Security) -> None:
        self._listener = listen(address, security)
        self.address = Address(address.host, self._listener.getsockname()[1])
        self._name = f"rainband-{secrets.token_hex(16)}"
        add_port(server, f"unix-abstract:{self._name}", address, security)
        self._is_sealed = security.tls_cert is not None
        self._tickets: dict[bytes, Ticket] = {}

    def open(self) -> None:
        """Once the gRPC server has started."""
        threading.Thread(target=asyncio.run, args=(self._accept(),), daemon=True).start()

    @contextmanager
    def expecting(self) -> Iterator[Ticket]:
        """Inside, one connection may show the ticket."""
        ticket = Ticket(lane.new_offer(self._is_sealed))
        self._tickets[ticket.offer.ticket] = ticket
        try:
            yield ticket
        finally:
            self._tickets.pop(ticket.offer.ticket, None)
            if ticket.connection:
                ticket.connection.close()

    async def _accept(self) -> None:
        self._listener.setblocking(False)
        tasks: set[asyncio.Task[None]] = set()
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError:  # as when there are too many open files
                await asyncio.sleep(_PAUSE_SECONDS)
                continue
            tasks.add(task := asyncio.create_task(self._admit(connection)))
            task.add_done_callback(tasks.discard)

    async def _admit(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):  # which a time-out is too
            async with asyncio.timeout(_GREETING_SECONDS):
                if (first := await _read(connection, len(lane.MARK))) == lane.MARK:
                    self._hand_over(connection, await _read(connection, lane.TICKET_BYTES))
                    return
            await self._relay(connection, first)

    def _hand_over(self, connection: socket.socket, shown: bytes) -> None:
        if ticket := self._tickets.pop(shown, None):
            ticket.connection = connection.dup()
            connection.send(lane.MARK)

    async def _relay(self, outer: socket.socket, first: bytes) -> None:
        watch_link(outer)
        outer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with socket.socket(socket.AF_UNIX) as inner:
            inner.setblocking(False)
            inner.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, CHUNK_BYTES)
            await asyncio.get_running_loop().sock_connect(inner, f"\0{self._name}")
            inner.send(first)
            await asyncio.gather(_pump(outer, inner), _pump(inner, outer))


async def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := await asyncio.get_running_loop().sock_recv(connection, size - len(data))):
            raise ConnectionError
        data += more
    return data


async def _pump(source: socket.socket, target: socket.socket) -> None:
    """When either direction ends, both do."""
    loop = asyncio.get_running_loop()
    with suppress(OSError):
        while data := await loop.sock_recv(source, CHUNK_BYTES):
            await loop.sock_sendall(target, data)
            await asyncio.sleep(0)  # neither call yields while its socket is ready
    for connection in (source, target):
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
