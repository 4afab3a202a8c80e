"""Flags that commands and services share, and the groups that let them: token and certificates."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from rainband.stores import check_local

if TYPE_CHECKING:
    from rainband.security import Security

T = TypeVar("T")


def with_groups(command: Callable[..., T]) -> Callable[..., T]:
    """A parameter whose type is a dataclass stands for that class's fields, each a flag."""
    signature = inspect.signature(command)
    groups: dict[str, Any] = {}
    flags: list[inspect.Parameter] = []
    for name, parameter in signature.parameters.items():
        if dataclasses.is_dataclass(group := parameter.annotation) and isinstance(group, type):
            groups[name] = group
            flags += inspect.signature(group).parameters.values()
        else:
            flags.append(parameter)

    @functools.wraps(command)
    def call(**given: Any) -> T:
        for value in given.values():
            if isinstance(value, Path):
                check_local(value)
        for name, group in groups.items():
            given[name] = group(**{f.name: given.pop(f.name) for f in dataclasses.fields(group)})
        return command(**given)

    keywords = [each.replace(kind=each.KEYWORD_ONLY) for each in flags]
    call.__signature__ = signature.replace(parameters=keywords)  # type: ignore[attr-defined]
    call.__annotations__ = {each.name: each.annotation for each in flags}
    return call


def flag(name: str, text: str, metavar: str | None = None, **checks: Any) -> Any:
    """One that a variable can set too: `--tls-ca` is RAINBAND_TLS_CA."""
    variable = f"RAINBAND_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", envvar=variable, help=text, metavar=metavar, **checks)


NoInstall = Annotated[
    bool, flag("no-install", "Install nothing that a run requires. Such a run waits instead.")
]
MirrorUrl = Annotated[
    str | None, flag("mirror", "Keep a current copy of the state there, as in s3://b/path.", "URL")
]
RestoreUrl = Annotated[
    str | None,
    flag("restore", "Start from a backup, or take the place of a mirror's lost head.", "URL"),
]


@dataclass(frozen=True)
class CallerFlags:
    token_file: Annotated[
        Path | None, flag("token-file", "A token, in place of RAINBAND_TOKEN.", "FILE")
    ] = None
    tls_ca: Annotated[Path | None, flag("tls-ca", "The CA to trust.", "PEM")] = None
    tls_cert: Annotated[Path | None, flag("tls-cert", "Our certificate.", "PEM")] = None
    tls_key: Annotated[Path | None, flag("tls-key", "Its private key.", "PEM")] = None
    insecure: Annotated[bool, flag("insecure", "Allow links beyond loopback without TLS.")] = False

    def security(self) -> "Security":
        from rainband.security import Security  # imports gRPC, which `--help` need not wait for

        token = None if self.token_file else os.environ.get("RAINBAND_TOKEN") or None
        tls = self.tls_ca, self.tls_cert, self.tls_key
        return Security(token, self.token_file, *tls, insecure=self.insecure)


@dataclass(frozen=True)
class ListenerFlags(CallerFlags):
    tls_client_auth: Annotated[
        bool, flag("tls-client-auth", "Admit only callers with a certificate from --tls-ca.")
    ] = False

    def security(self) -> "Security":
        return replace(super().security(), require_client_cert=self.tls_client_auth)
