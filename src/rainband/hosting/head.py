"""The machine that others join: the name that they know it by, and its certificate."""

import socket
from contextlib import suppress
from pathlib import Path

import psutil

from rainband.errors import SpecError
from rainband.rpc.address import Address, reachable_host
from rainband.rpc.certificates import issue
from rainband.security import Security

_FAR_AWAY = Address("192.0.2.1", 9)
"""An address that is on no network, so the way to it is the default route."""


def public_host(listen: Address, advertise: str | None) -> str:
    if advertise:
        return advertise.strip("[]").lower()
    if listen.is_wildcard:
        return reachable_host(_FAR_AWAY)
    with suppress(OSError):  # listening will fail, and say why
        own = socket.gethostbyname(listen.host)
        if Address(own, 0).is_loopback and not listen.is_loopback:
            raise SpecError(
                f"on this machine {listen.host} is {own}, which no other can reach; "
                f"give --listen 0.0.0.0:{listen.port} --advertise {listen.host}"
            )
    return listen.host.lower()


def certify(folder: Path, public: str, listen: Address) -> Security:
    """Makes the CA if `folder` has none, and a new certificate, since addresses may have changed.

    The certificate names the `public` host first, and invitations lead there.
    """
    interfaces = (each for addresses in psutil.net_if_addrs().values() for each in addresses)
    own = [each.address for each in interfaces if each.family == socket.AF_INET]
    hosts = [public, *own, "::1", "localhost", *([] if listen.is_wildcard else [listen.host])]
    certificate, key = folder / "head.pem", folder / "head.key"
    certificate.unlink(missing_ok=True)
    key.unlink(missing_ok=True)
    issue(folder, "head", list(dict.fromkeys(hosts)))
    return Security(None, None, folder / "ca.pem", certificate, key, tls_ca_key=folder / "ca.key")
