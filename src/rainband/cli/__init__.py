"""The `rainband` command. Each subcommand imports the SDK when it runs, so help is quick."""

import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from rainband.cli.stats import stats
from rainband.cli.train import train
from rainband.errors import RainbandError, SpecError
from rainband.text import printable

app = typer.Typer(
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(train)
app.command()(stats)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"rainband {version('rainband')}")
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


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 when done, 1 if the run or call failed, 2 for bad usage, 130 if interrupted."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # or it logs every failed handshake
    try:
        app(arguments, prog_name="rainband", obj=arguments)
    except RainbandError as error:
        print(f"rainband: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, SpecError) else 1)
