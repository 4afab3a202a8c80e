"""Makes Ctrl-C and SIGTERM one thing: a `KeyboardInterrupt` in the main thread."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

_ECHO_SECONDS = 0.2


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Leaves alone any signal that the program already handles or ignores."""
    last = float("-inf")

    def interrupt(*_: object) -> None:
        nonlocal last
        # `timeout` and other wrappers pass on a signal that the whole group got as well, and
        # that echo must not count as the second Ctrl-C, which gives up on saving.
        if time.monotonic() - last > _ECHO_SECONDS:
            last = time.monotonic()
            raise KeyboardInterrupt

    replaced = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                replaced[number] = signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number, handler in replaced.items():
            signal.signal(number, handler)
