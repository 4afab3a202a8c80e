"""Says why the user's code has exited, where a parser of arguments made it."""

import argparse
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from rainband.errors import ModelError
from rainband.text import abridged


@contextmanager
def explaining_arguments(name: str) -> Iterator[None]:
    """No other trainer would do better with the same arguments, so the run is refused."""
    try:
        yield
    except SystemExit as exit_:
        if complaint := _complaint(exit_):
            raise ModelError(f"{name} refused its arguments: {abridged(complaint, 500)}") from None
        raise


def _complaint(exit_: SystemExit) -> str:
    """Parsers print it and exit with a bare status, so it is taken from where they had it."""
    for frame, _ in traceback.walk_tb(exit_.__traceback__):
        if frame.f_code is argparse.ArgumentParser.error.__code__:
            return str(frame.f_locals["message"])
    # click, and so typer, exit while they handle a UsageError.
    describe = getattr(exit_.__context__, "format_message", None)
    is_usage = any(kind.__name__ == "UsageError" for kind in type(exit_.__context__).__mro__)
    return str(describe()) if describe and is_usage else ""
