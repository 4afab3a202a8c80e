"""The calls by which a machine or a person comes into a cluster."""

import socket
import threading
from contextlib import closing, suppress
from pathlib import Path

from rainband.calls.connection import CALL_SECONDS, Connection
from rainband.errors import AuthError
from rainband.job.release import VERSION
from rainband.rpc import tokens
from rainband.rpc.address import Address
from rainband.rpc.invitation import Invitation
from rainband.security import Security
from rainband.v1 import access_pb2 as pb

_POLL_SECONDS = 0.05


def redeem(invitation: Invitation, tls_ca: Path, name: str = "") -> str:
    """Gives the new token. `name` is what a machine would like to be called."""
    token = tokens.new(tokens.MACHINE if invitation.command == "join" else tokens.USER)
    request = pb.RedeemRequest(secret=invitation.secret, token=token, name=name)
    security = Security(token, tls_ca=tls_ca)
    with closing(Connection(invitation.address, security, CALL_SECONDS)) as connection:
        try:
            connection.call(connection.access_stub.Redeem, request)
        except AuthError as error:
            raise AuthError(error.reason) from None
    return token


def describe_caller(connection: Connection) -> pb.GetCallerResponse:
    request = pb.GetCallerRequest()
    reply: pb.GetCallerResponse = connection.call(connection.access_stub.GetCaller, request)
    return reply


def check_release(connection: Connection) -> None:
    connection.call(connection.access_stub.Certify, pb.CertifyRequest(version=VERSION))


def certify(connection: Connection, port: socket.socket, public: Address, key: bytes) -> bytes:
    """A certificate for the public `key`; empty unless calls to `public` arrive at `port`."""
    request = pb.CertifyRequest(version=VERSION, address=str(public), public_key=key)
    answered = threading.Event()
    showing = threading.Thread(target=_show_key, args=(port, key, answered))
    showing.start()
    try:
        return bytes(connection.call(connection.access_stub.Certify, request).certificate)
    finally:
        answered.set()
        showing.join()


def _show_key(port: socket.socket, key: bytes, answered: threading.Event) -> None:
    port.settimeout(_POLL_SECONDS)
    while not answered.is_set():
        with suppress(OSError), port.accept()[0] as caller:
            caller.sendall(key)
