"""The one word that admits a machine or a person: where the cluster is, its CA, and a secret."""

import base64
import hashlib
import re
import shlex
import socket
import ssl
from dataclasses import dataclass, field
from typing import Literal

from rainband.errors import AuthError, SpecError, UnreachableError
from rainband.job.release import VERSION
from rainband.rpc.address import Address

Command = Literal["join", "login"]
SECRET_BYTES = 16
_PIN_BYTES = 16
_FORMAT = "1"
_CONTACT_SECONDS = 10.0


def pin_of(certificate: str) -> bytes:
    """A fingerprint of one in PEM format."""
    return hashlib.sha256(ssl.PEM_cert_to_DER_cert(certificate)).digest()[:_PIN_BYTES]


@dataclass(frozen=True)
class Invitation:
    command: Command
    """The one that takes it."""
    address: Address
    pin: bytes
    secret: bytes = field(repr=False)

    @classmethod
    def parse(cls, text: str, expected: Command | None = None) -> "Invitation":
        form = re.fullmatch(r"(.+)/(join|login)(\d+)-(.*)", text.strip())
        if form is None:
            raise SpecError("that is not an invitation; copy the line that rainband invite prints")
        address, command, version, key = form.groups()
        if version != _FORMAT:
            raise SpecError(
                f"the invitation is from another version of Rainband than this, which is "
                f"{VERSION}; install the cluster's version here"
            )
        if not re.fullmatch(r"[a-z2-7]{52}", key):
            raise SpecError("the invitation is not whole; copy all of it, as one word")
        if expected not in (None, command):
            raise SpecError(f"this invitation is for rainband {command}, not rainband {expected}")
        raw = base64.b32decode(f"{key}====", casefold=True)
        kind: Command = "join" if command == "join" else "login"
        return cls(kind, Address.parse(address), raw[:_PIN_BYTES], raw[_PIN_BYTES:])

    def __str__(self) -> str:
        key = base64.b32encode(self.pin + self.secret).decode().rstrip("=").lower()
        return f"{self.address}/{self.command}{_FORMAT}-{key}"

    @property
    def line(self) -> str:
        return f"rainband {self.command} {shlex.quote(str(self))}"

    def fetch_authority(self) -> str:
        """The pinned CA's certificate, which the coordinator shows after its own.

        Nothing is sent on this connection. Calls then go over one that trusts that CA alone.
        """
        stranger = f"what answers at {self.address} is not the cluster that made this invitation"
        try:
            shown = _certificates_at(self.address)
        except (ssl.SSLError, ConnectionResetError):
            raise UnreachableError(f"{stranger}: it does not speak TLS") from None
        except OSError as error:
            raise UnreachableError(
                f"cannot reach the coordinator at {self.address}: {error.strerror or error}; "
                f"check that it runs, and that no firewall blocks port {self.address.port}"
            ) from None
        if pinned := [each for each in shown if pin_of(each) == self.pin]:
            return pinned[0]
        raise AuthError(f"{stranger}: it has another CA")


def _certificates_at(address: Address) -> list[str]:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    with (
        socket.create_connection((address.host, address.port), _CONTACT_SECONDS) as plain,
        context.wrap_socket(plain, server_hostname=address.host) as link,
    ):
        # The method is public from Python 3.13 on, and stands here in all from 3.10.
        chain = link._sslobj.get_unverified_chain()  # type: ignore[attr-defined]
        return [each.public_bytes() for each in chain or ()]
