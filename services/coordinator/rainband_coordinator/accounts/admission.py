"""Invitations, and the machines that have come in by one."""

import asyncio
import itertools
import math
import secrets
import time
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from rainband.errors import AuthError, NotFoundError, SpecError, StateError
from rainband.rpc.address import Address
from rainband.rpc.certificates import Authority, hosts_in, name_of_key
from rainband.rpc.invitation import SECRET_BYTES, Invitation, pin_of
from rainband.security import Security
from rainband.text import abridged, duration
from rainband_coordinator.accounts import users
from rainband_coordinator.operate.coordinator import Coordinator
from rainband_coordinator.store.database.accounts import Kind, Machine, Secret

_LONGEST_SECONDS = 366 * 86_400
_PROBE_SECONDS = 3.0
_ASK_AGAIN = "an admin can make another with: rainband invite"


@dataclass(frozen=True)
class Terms:
    """Of an invitation. `access.proto` documents them."""

    user: str
    is_admin: bool
    seconds: float
    uses: int
    address: str


class Admission:
    def __init__(self, coordinator: Coordinator, security: Security) -> None:
        self._coordinator, self._accounts = coordinator, coordinator.database.accounts
        self._asks_for_certificates = security.require_client_cert
        self.port = 0
        """The coordinator's, once it listens."""
        self._authority: Authority | None = None
        self._own_hosts: list[str] = []
        self.browser_ca = ""
        if security.tls_ca and security.tls_ca_key and security.tls_cert:
            self._authority = Authority.read(security.tls_ca, security.tls_ca_key)
            self._own_hosts = hosts_in(security.tls_cert)
            if not self._own_hosts:
                raise SpecError(f"{security.tls_cert} is not a certificate that names a host")
            self.browser_ca = self._authority.for_browsers(self._own_hosts)

    def invite(self, inviter: str, terms: Terms) -> Invitation:
        pin = pin_of(self._signer().pem)
        if self._asks_for_certificates:
            raise StateError("with --tls-client-auth, a newcomer could not make its first call")
        if not 0 < terms.seconds <= _LONGEST_SECONDS:
            raise SpecError("an invitation must last for some time, and for a year at most")
        address = Address.parse(terms.address or str(Address(self._own_hosts[0], self.port)))
        if address.host.lower() not in self._own_hosts:
            raise SpecError(
                f"the coordinator's certificate is not for {abridged(address.host)}, "
                f"but for {', '.join(self._own_hosts)}"
            )
        secret, now = secrets.token_bytes(SECRET_BYTES), time.time()
        meaning = Secret(Kind.JOIN, inviter, now + terms.seconds, terms.uses or math.inf)
        with self._coordinator.database.transaction():
            if terms.user:
                name = users.ensure(self._accounts, terms.user, terms.is_admin).name
                meaning = replace(meaning, kind=Kind.LOGIN, holder=name, uses=1)
            self._accounts.put(secret, meaning, now)
        return Invitation("login" if terms.user else "join", address, pin, secret)

    def cancel_invitations(self) -> None:
        self._coordinator.commit(self._accounts.forget_invitations)

    def redeem(self, secret: bytes, token: str, name: str) -> None:
        accounts, now = self._accounts, time.time()
        invitation = accounts.look_up(secret)
        if invitation is None or invitation.kind not in (Kind.JOIN, Kind.LOGIN):
            raise AuthError(f"the invitation has been cancelled, or is mistyped; {_ASK_AGAIN}")
        if accounts.look_up(token.encode()):
            return  # an earlier try's reply was lost
        if now >= invitation.expires_at:
            ago = duration(now - invitation.expires_at)
            raise AuthError(f"the invitation expired {ago} ago; {_ASK_AGAIN}")
        if invitation.uses < 1:
            raise AuthError(f"the invitation has been used up; {_ASK_AGAIN}")
        with self._coordinator.database.transaction():
            if invitation.kind is Kind.LOGIN:
                users.give_token(accounts, Kind.USER, invitation.holder, token)
            else:
                machine = Machine(self._free_name(name), now)
                accounts.add_machine(machine, secret)
                users.give_token(accounts, Kind.MACHINE, machine.name, token)
            accounts.put(secret, replace(invitation, uses=invitation.uses - 1), now)

    async def certify(self, machine: str, server: Address, key: bytes) -> bytes:
        """Empty unless it is that machine which answers at `server`."""
        certificate = self._signer().sign(f"machine {machine}"[:64], key, [name_of_key(key)])
        with suppress(OSError, EOFError):
            async with asyncio.timeout(_PROBE_SECONDS):
                reader, writer = await asyncio.open_connection(server.host, server.port)
                with closing(writer):
                    # Behind a NAT, the machine's address may be that of another one here.
                    if await reader.readexactly(len(key)) == key:
                        return certificate
        return b""

    def revoke(self, name: str) -> None:
        if (machine := self._accounts.machine(name)) is None:
            raise NotFoundError(f"there is no machine {abridged(name)!r}")
        self._coordinator.commit(lambda: self._accounts.remove_machine(machine.name))
        self._coordinator.expel(machine.name)

    def _signer(self) -> Authority:
        if self._authority is None:
            raise StateError(
                "this cluster takes no invitations; start it with rainband up --listen HOST:PORT, "
                "or give the coordinator --tls-ca-key"
            )
        return self._authority

    def _free_name(self, wanted: str) -> str:
        users.check_name(wanted, "machine")
        names = itertools.chain([wanted], (f"{wanted}-{number}" for number in itertools.count(2)))
        return next(name for name in names if self._accounts.machine(name) is None)
