"""Reports an exception of the user's code."""

import os
import sys
import traceback
from pathlib import Path

from rainband.text import encodable


def users_traceback(error: BaseException, folder: Path) -> str:
    """The traceback without our frames, and with the paths that the user knows."""
    loaded = filter(None, map(sys.modules.get, ("rainband", "rainband_worker")))
    ours = [f"{package.__path__[0]}{os.sep}" for package in loaded]
    report = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = report
    while link is not None:
        link.stack[:] = [
            frame
            for frame in link.stack
            if not frame.filename.startswith((*ours, "<frozen importlib", "<frozen runpy"))
        ]
        link = link.__cause__ or link.__context__
    return encodable("".join(report.format()).replace(f"{folder}{os.sep}", ""))


def headline(error: BaseException) -> str:
    """The exception's type and the first line of its message."""
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return f"the code exited with status {error.code or 0}; what it printed is in the run's log"
    # A syntax error's place comes before that, indented, and any notes come after it.
    parts = traceback.format_exception_only(error)
    return encodable(next(part for part in parts if not part.startswith(" ")).splitlines()[0])
