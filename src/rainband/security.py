"""Who may talk to a cluster: its token, and the certificates for TLS."""

import hmac
import os
import secrets
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import grpc

from rainband.disk import xdg
from rainband.errors import AuthError, SpecError

if TYPE_CHECKING:
    from rainband.rpc.address import Address

_HEADER = "authorization"
_YES = ("1", "true", "t", "yes", "y", "on")
"""As the commands read a flag's variable."""


def config_folder() -> Path:
    return xdg.config_home() / "rainband"


def default_token_file() -> Path:
    """Where a coordinator that was given no token keeps the one it made."""
    return config_folder() / "token"


def offered_token(metadata: Iterable[tuple[str, str | bytes]]) -> str:
    """The one that a call came with, or an empty one."""
    value = next((value for key, value in metadata if key == _HEADER), "")
    is_bearer = isinstance(value, str) and value.isascii() and value.startswith("Bearer ")
    return str(value).removeprefix("Bearer ") if is_bearer else ""


@dataclass(frozen=True)
class Security:
    """One process's credentials. Its links use TLS if it has a CA or a certificate."""

    token: str | None = field(default=None, repr=False)
    token_file: Path | None = None
    tls_ca: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    require_client_cert: bool = False
    insecure: bool = False
    """Without TLS, it may call and listen beyond loopback. With TLS it changes nothing."""
    tls_ca_key: Path | None = None
    """With it, a coordinator certifies the machines that join."""

    def __post_init__(self) -> None:
        if (self.tls_cert is None) != (self.tls_key is None):
            raise SpecError("--tls-cert and --tls-key go together; only one was given")
        if self.require_client_cert and not (self.tls_ca and self.tls_cert):
            raise SpecError("--tls-client-auth needs --tls-ca, --tls-cert and --tls-key")
        if self.tls_ca_key and not (self.tls_ca and self.tls_cert):
            raise SpecError("--tls-ca-key needs --tls-ca, --tls-cert and --tls-key")

    @classmethod
    def from_environment(cls) -> "Security":
        def path(name: str) -> Path | None:
            return Path(value) if (value := os.environ.get(f"RAINBAND_{name}")) else None

        return cls(
            token=None if path("TOKEN_FILE") else os.environ.get("RAINBAND_TOKEN") or None,
            token_file=path("TOKEN_FILE"),
            tls_ca=path("TLS_CA"),
            tls_cert=path("TLS_CERT"),
            tls_key=path("TLS_KEY"),
            insecure=os.environ.get("RAINBAND_INSECURE", "").strip().lower() in _YES,
        )

    def find_token(self) -> str | None:
        """Reads the file anew each time, since a coordinator may have only just written it."""
        token = self.token
        if token is None:
            file = self.token_file or default_token_file()
            if self.token_file is None and not file.exists():
                return None
            token = _read(file, "token file").decode("utf-8-sig", "replace")
        token = token.strip()
        if not (token and token.isascii() and token.isprintable()):
            raise AuthError("the token must be one line of printable ASCII, and not empty")
        return token

    def with_token(self) -> "Security":
        """These credentials with a token for certain: the one found, or else a new one."""
        if self.find_token() is None:
            _create_token(default_token_file())
        return replace(self, token=self.find_token())

    def metadata(self) -> list[tuple[str, str]]:
        token = self.find_token()
        return [(_HEADER, f"Bearer {token}")] if token else []

    def admits(self, metadata: Iterable[tuple[str, str | bytes]]) -> bool:
        token = self.find_token()
        return token is not None and hmac.compare_digest(offered_token(metadata), token)

    def for_run(self, credential: str) -> "Security":
        """With an assignment's credential in place of the token."""
        return replace(self, token=credential, token_file=None)

    def check_exposure(self, listen: "Address") -> None:
        if not (self.tls_cert or listen.is_loopback or self.insecure):
            raise SpecError(
                f"listening on {listen} would send the token and the model in the clear; "
                "give --tls-cert and --tls-key, or --insecure on a network that you trust"
            )

    def check_call(self, peer: "Address") -> None:
        stays_here = peer.is_loopback or peer.is_wildcard
        if not (self.tls_ca or self.tls_cert or stays_here or self.insecure):
            raise SpecError(
                f"calling {peer} would send the token in the clear; use rainband login or give "
                "--tls-ca, or give --insecure (RAINBAND_INSECURE=1) on a network that you trust"
            )

    def channel_credentials(self) -> grpc.ChannelCredentials | None:
        if not (self.tls_ca or self.tls_cert):
            return None
        return grpc.ssl_channel_credentials(
            _pem(self.tls_ca), _pem(self.tls_key), _pem(self.tls_cert)
        )

    def server_credentials(self) -> grpc.ServerCredentials | None:
        key, cert = _pem(self.tls_key), _pem(self.tls_cert)
        if key is None or cert is None:
            return None
        if self.tls_ca_key:  # the invited know only the CA's fingerprint
            cert += b"\n" + (_pem(self.tls_ca) or b"")
        clients = _pem(self.tls_ca) if self.require_client_cert else None
        return grpc.ssl_server_credentials([(key, cert)], clients, self.require_client_cert)


def _read(path: Path, what: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SpecError(f"cannot read the {what} {path}: {error.strerror}") from None


def _pem(path: Path | None) -> bytes | None:
    if path is None:
        return None
    data = _read(path, "TLS file")
    if b"-----BEGIN " not in data:
        raise SpecError(f"{path} is not in PEM format")
    return data


def _create_token(path: Path) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # made with mode 0600
            draft.write(secrets.token_urlsafe(32) + "\n")
            draft.flush()
            os.link(draft.name, path)  # whole or not at all, and never over another's
    except FileExistsError:
        pass
    except OSError as error:
        raise SpecError(
            f"cannot write a token to {path}: {error.strerror}; set RAINBAND_TOKEN instead"
        ) from None
