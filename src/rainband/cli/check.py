"""`rainband check`."""

from importlib import import_module
from typing import Annotated

import typer

from rainband.cli import flags


def check(
    source: flags.Source,
    *,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="How many steps to take.")] = 3,
    overrides: flags.Overrides,
) -> None:
    """Take a few steps and evaluate, here in the terminal, and report what a run would do.

    It starts no services, so breakpoint() works, and it keeps nothing that it trains.
    """
    from rainband.calls.submission import Submission
    from rainband.spec import load_spec

    submission = Submission.prepare(load_spec(source, overrides.keys()))
    # The library never imports a service, but this command is a trainer.
    checking = import_module("rainband_worker.training.solo.check")
    checking.check(submission.spec, submission.bundle, steps)
