"""The cluster that this person's commands use when they are told of no other."""

import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from rainband.disk.writing import write_atomically, writing
from rainband.errors import SpecError
from rainband.rpc.address import Address
from rainband.security import Security, config_folder


def login_folder() -> Path:
    """It has the files `address`, `ca.pem` and `token`."""
    return config_folder() / "login"


@dataclass(frozen=True)
class Login:
    address: Address
    tls_ca: Path
    token_file: Path | None
    """None in the login that `rainband up` makes, whose user has the cluster's own token."""

    @classmethod
    def find(cls) -> "Login | None":
        try:
            folder = login_folder()
            address = Address.parse((folder / "address").read_text("utf-8-sig", "replace"))
        except (OSError, RuntimeError):  # the latter for an account with no home
            return None
        except SpecError as error:
            raise SpecError(f"{folder / 'address'}: {error}") from None
        token = folder / "token"
        return cls(address, folder / "ca.pem", token if token.exists() else None)

    def complete(self, security: Security) -> Security:
        """What `security` has already stays."""
        has_token = security.token or security.token_file
        token_file = security.token_file if has_token else self.token_file
        return replace(security, token_file=token_file, tls_ca=security.tls_ca or self.tls_ca)


def save(address: Address, authority: str, token: str | None) -> None:
    forget()
    with writing(folder := login_folder()):
        folder.mkdir(mode=0o700, parents=True)
    # Without the address there is no login, so it comes last.
    for name, text in (("token", token), ("ca.pem", authority), ("address", str(address))):
        if text:
            write_atomically(folder / name, [f"{text.strip()}\n".encode()], mode=0o600)


def forget() -> None:
    with writing(login_folder()), suppress(FileNotFoundError):
        shutil.rmtree(login_folder())
