"""The flags with which any command or service is given its token and its certificates."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from rainband.security import Security


def _flag(name: str, text: str, metavar: str | None = None) -> Any:
    variable = f"RAINBAND_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", envvar=variable, help=text, metavar=metavar)


@dataclass(frozen=True)
class CallerFlags:
    token_file: Annotated[
        Path | None, _flag("token-file", "The cluster's token, in place of RAINBAND_TOKEN.", "FILE")
    ] = None
    tls_ca: Annotated[Path | None, _flag("tls-ca", "The CA to trust.", "PEM")] = None
    tls_cert: Annotated[Path | None, _flag("tls-cert", "Our certificate.", "PEM")] = None
    tls_key: Annotated[Path | None, _flag("tls-key", "Its private key.", "PEM")] = None

    def security(self) -> "Security":
        from rainband.security import Security  # imports gRPC, which `--help` need not wait for

        token = None if self.token_file else os.environ.get("RAINBAND_TOKEN") or None
        return Security(token, self.token_file, self.tls_ca, self.tls_cert, self.tls_key)


@dataclass(frozen=True)
class ListenerFlags(CallerFlags):
    tls_client_auth: Annotated[
        bool, _flag("tls-client-auth", "Admit only callers with a certificate from --tls-ca.")
    ] = False
    insecure: Annotated[bool, _flag("insecure", "Listen beyond loopback without TLS.")] = False

    def security(self) -> "Security":
        return replace(
            super().security(), require_client_cert=self.tls_client_auth, insecure=self.insecure
        )
