"""What a joined machine keeps, so that the same command brings it back after a reboot."""

import re
import socket
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from rainband.calls import admission
from rainband.calls.connection import CALL_SECONDS, Connection
from rainband.disk import xdg
from rainband.disk.locks import Lock, lock_state
from rainband.disk.writing import write_atomically, writing
from rainband.errors import AuthError, SpecError, UnreachableError
from rainband.node.head import Head
from rainband.rpc.invitation import Invitation, pin_of
from rainband.security import Security

_RETRY_SECONDS = 1.0


def host_name() -> str:
    """In the letters that a machine's name may have."""
    return re.sub(r"[^\w-]", "", socket.gethostname().split(".")[0], flags=re.ASCII) or "machine"


def default_folder(invitation: Invitation) -> Path:
    """One for each cluster, and for each of the machines that share a home folder."""
    return xdg.state_home() / "rainband" / f"{host_name()}-{invitation.pin.hex()[:8]}"


class Membership:
    def __init__(self, invitation: Invitation, folder: Path) -> None:
        self._invitation, self.folder = invitation, folder.absolute()
        self.tls_ca, self.token_file = self.folder / "ca.pem", self.folder / "token"
        self.head_file = self.folder / "head.json"

    @property
    def head(self) -> Head:
        """As the machine's nodes have last found it."""
        return Head(self._invitation.address, self.head_file)

    def claim(self) -> Lock:
        with writing(self.folder):
            try:
                return lock_state(self.folder)
            except BlockingIOError:
                raise SpecError(
                    f"this machine has joined already: another rainband join uses {self.folder}"
                ) from None

    def connect(self) -> Connection:
        security = Security(token_file=self.token_file, tls_ca=self.tls_ca)
        return Connection(self.head.address, security, CALL_SECONDS)

    def establish(self, name: str, tell: Callable[[str], None]) -> str:
        """Uses the invitation unless the machine belongs already. Gives the machine's name."""
        if is_member := self.token_file.exists() and self.tls_ca.exists():
            self._check_same_cluster()
        write_atomically(self.tls_ca, [self._await_authority(is_member, tell).encode()])
        known_as = self.machine_name() if is_member else None
        if known_as is None:
            try:
                token = admission.redeem(self._current_invitation, self.tls_ca, name)
            except AuthError as error:
                before = "this machine's credential has been revoked, and " if is_member else ""
                raise AuthError(f"{before}{error}") from None
            write_atomically(self.token_file, [f"{token}\n".encode()], mode=0o600)
        with closing(self.connect()) as connection:
            admission.check_release(connection)
            return known_as or admission.describe_caller(connection).machine.name

    def machine_name(self) -> str | None:
        """As the cluster knows it; None if its credential has been revoked."""
        try:
            with closing(self.connect()) as connection:
                return admission.describe_caller(connection).machine.name
        except AuthError:
            return None

    @property
    def _current_invitation(self) -> Invitation:
        return replace(self._invitation, address=self.head.address)

    def _check_same_cluster(self) -> None:
        try:
            is_same = pin_of(self.tls_ca.read_text("ascii")) == self._invitation.pin
        except ValueError:
            is_same = False
        if not is_same:
            raise SpecError(f"{self.folder} is of another cluster; give --state a new folder")

    def _await_authority(self, is_patient: bool, tell: Callable[[str], None]) -> str:
        """After a power cut, a member may be up before its coordinator is."""
        has_told = False
        while True:
            try:
                return self._current_invitation.fetch_authority()
            except UnreachableError as error:
                if not is_patient:
                    raise
                if self.head.look():
                    continue
                if not has_told:
                    has_told = True
                    tell(f"{error}; trying again until it answers")
            time.sleep(_RETRY_SECONDS)
