"""`rainband certs` and `browser-ca`."""

import secrets
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from rainband.cli import flags, output


def certs(
    hosts: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[HOST]...",
            help="The names and addresses that the coordinator and the servers are called by.",
        ),
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the files go.")] = Path("certs"),
    name: Annotated[str, typer.Option(help="The files are NAME.pem and NAME.key.")] = "node",
    days: Annotated[int, typer.Option(min=1, max=3650, help="How long it is valid.")] = 825,
) -> None:
    """Make a certificate; and the first time, a CA, a token and the node token.

    Without hosts, the certificate is for a worker or a person, who only make calls.
    """
    from rainband.disk.writing import write_atomically
    from rainband.rpc import tokens
    from rainband.rpc.certificates import Authority, issue, write_secret

    written = issue(out, name, hosts or (), days)
    if hosts:
        limited = Authority.read(out / "ca.pem", out / "ca.key").for_browsers(hosts)
        written.append(out / f"{name}-browser-ca.pem")
        write_atomically(written[-1], [limited.encode()])
    with suppress(FileExistsError):
        write_secret(out / "token", f"{secrets.token_urlsafe(32)}\n".encode())
        written.append(out / "token")
    with suppress(FileExistsError):
        for_nodes = tokens.for_nodes((out / "token").read_text("utf-8-sig"))
        write_secret(out / "node-token", f"{for_nodes}\n".encode())
        written.append(out / "node-token")
    output.say("\n".join(map(str, written)))


def browser_ca(*, cluster: flags.Cluster) -> None:
    """Print a CA for your browser to import, which can vouch only for the console's hosts."""
    with cluster.client() as client:
        output.say(client.browser_ca().strip())
