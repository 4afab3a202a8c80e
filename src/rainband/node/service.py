"""What the three service commands have in common: flags, logging, and how they end."""

import contextlib
import io
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import structlog
import typer

from rainband.errors import RainbandError, SpecError
from rainband.node.flags import flag, with_groups
from rainband.node.machine import require_linux

CoordinatorFlag = Annotated[str, flag("coordinator", "The coordinator to attach to.", "HOST:PORT")]
ListenFlag = Annotated[
    str,
    flag("listen", "Where to listen. Anything but loopback needs TLS or --insecure.", "HOST:PORT"),
]
HeadFileFlag = Annotated[
    Path | None,
    flag("head-file", "Remembers where a coordinator with a mirror has moved to.", "FILE"),
]
NameFlag = Annotated[str | None, flag("name", "Shown in listings. Default: HOST-PID.")]
TetheredFlag = Annotated[
    bool,
    flag("tethered", "Exit at once when standard input closes, so as not to outlive a launcher."),
]


class _Stderr(io.StringIO):
    """A log on a full disk loses lines, and must not stop the service that writes it."""

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):
            sys.stderr.write(text)
            sys.stderr.flush()
        return len(text)


def configure_logging(service: str) -> None:
    """Logs go to stderr: for people on a terminal, and otherwise as JSON lines."""
    renderers: list[structlog.typing.Processor] = (
        [structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)]
        if sys.stderr.isatty()
        else [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    )
    structlog.configure(
        processors=[
            lambda _logger, _method, event: {"service": service, **event},
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            *renderers,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=structlog.WriteLoggerFactory(_Stderr()),
    )


_tethered = threading.Event()


def on_shutdown(handler: Callable[[], object]) -> None:
    """Calls `handler` at the first SIGTERM or SIGINT. A second signal ends the process.

    Not a tethered one: Slurm signals all of a task's processes, and then its launcher does too.
    """

    def first_signal(*_: object) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, (lambda *_: None) if _tethered.is_set() else signal.SIG_DFL)
        # In a thread, since the interrupted code may hold a lock that the handler takes.
        threading.Thread(target=handler, daemon=True).start()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, first_signal)


def exit_with_launcher() -> None:
    """However a launcher ends, the kernel closes its end of our standard input."""

    def wait() -> None:
        while os.read(0, 4096):
            pass
        os._exit(0)

    _tethered.set()
    threading.Thread(target=wait, daemon=True).start()


def run_service(name: str, command: Callable[..., None]) -> None:
    """Runs a service's command line, and exits with the status that its outcome calls for."""
    configure_logging(name)
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its own lines are not JSON
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(with_groups(command))
    try:
        require_linux("this service")
        app()
    except RainbandError as error:
        print(f"{name}: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, SpecError) else 1)
