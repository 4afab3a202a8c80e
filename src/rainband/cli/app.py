"""The `rainband` command. Each subcommand imports the SDK when it runs, so help is quick."""

import io
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from rainband.cli import (
    certs,
    convert,
    machines,
    models,
    node_token,
    nodes,
    people,
    results,
    runs,
    stats,
    steering,
    sweeps,
    train,
    up,
)
from rainband.errors import RainbandError, SpecError
from rainband.job.release import VERSION
from rainband.node.flags import with_groups
from rainband.text import printable

app = typer.Typer(
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _add(parent: typer.Typer, *commands: Callable[..., None]) -> None:
    for command in commands:
        parent.command()(with_groups(command))


def _add_group(name: str, listing: Callable[..., None], *commands: Callable[..., None]) -> None:
    group = typer.Typer(callback=with_groups(listing), invoke_without_command=True)
    _add(group, *commands)
    app.add_typer(group, name=name)


_add(app, train.train, train.check, up.up, steering.submit)
_add(app, runs.runs, runs.show, runs.watch, runs.logs, stats.stats)
_add(app, results.checkpoints, results.export, results.evaluate)
_add(app, steering.pause, steering.resume, steering.stop, steering.scale, steering.delete)
_add(app, nodes.nodes, nodes.drain, nodes.backup, sweeps.sweep, convert.convert, certs.certs)
_add(app, machines.invite, machines.join, people.login, people.logout, certs.browser_ca)
_add(app, node_token.node_token)
_add_group("machines", machines.listing, machines.revoke)
_add_group("users", people.listing, people.add, people.remove)
_add_group("models", models.listing, models.add, models.show, models.remove)
_add_group(
    "sweeps",
    sweeps.listing,
    sweeps.show,
    sweeps.watch,
    sweeps.export,
    sweeps.stop,
    sweeps.restart,
    sweeps.delete,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"rainband {VERSION}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version and exit."
        ),
    ] = False,
) -> None:
    """Parameter-server training for plain PyTorch models."""


def _print_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {printable(str(message))}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 when done, 1 if the run or call failed, 2 for bad usage, 130 if interrupted."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # or it logs every failed handshake
    # On Windows a pipe has the system's code page, and a run may print any character.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _print_warning
            app(arguments, prog_name="rainband", obj=arguments)
    except RainbandError as error:
        print(f"rainband: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, SpecError) else 1)
