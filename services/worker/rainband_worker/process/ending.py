"""What Python does at its exit, for a process that ends with `os._exit`.

The interpreter's own exit takes most of a second to tear torch down, has no deadline, and leaves
open whatever a daemon thread can still reach.
"""

import atexit
import ctypes
import gc
import io
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from itertools import compress
from types import FunctionType
from typing import Any

THREAD_SECONDS, ATEXIT_SECONDS, FILE_SECONDS = 5.0, 10.0, 5.0
_AGAIN_SECONDS = 0.5
"""`atexit` goes on to the next function after an exception, so each may need its own."""


class Overdue(BaseException):
    pass


def disown_finalizers() -> None:
    """Before forking. What exists by now belongs to the parent, and is not a child's to remove."""
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False


def await_threads() -> None:
    threading._shutdown()  # type: ignore[attr-defined]


def death_of(what: str, code: int) -> str:
    """For a process that has ended with this exit code, and has not said why."""
    if code >= 0:
        return f"{what} exited with status {code}"
    hint = ", perhaps for lack of memory" if -code == signal.SIGKILL else ""
    return f"{what} died of signal {-code} ({signal.strsignal(-code)}){hint}"


def wind_down() -> None:
    """From the main thread. Nothing but `os._exit` may follow."""
    _within(THREAD_SECONDS, "its threads", await_threads)
    _within(ATEXIT_SECONDS, "its atexit functions", atexit._run_exitfuncs)
    _within(FILE_SECONDS, "its files to close", _close_all)


def _within(seconds: float, what: str, work: Callable[[], None]) -> None:
    def interrupt(*_: object) -> None:
        raise Overdue(f"the trainer is ending, and has waited {seconds:g} s for {what}")

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds, _AGAIN_SECONDS)
    try:
        work()
    except Overdue as overdue:
        print(overdue, file=sys.__stderr__)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def flush_all() -> tuple[list[object], list[object]]:
    """Gives the files that are open for writing, and those with whatever has a finalizer.

    The spawner has hidden its own objects from the collector, so these are the trainer's.
    """
    everything = gc.get_objects()
    kinds = {kind for kind in set(map(type, everything)) if _is_file(kind) or _finalizes(kind)}
    found = list(compress(everything, map(kinds.__contains__, map(type, everything))))
    files = sorted((each for each in found if _is_file(type(each)) and _writes(each)), key=_depth)
    for file in (sys.stdout, sys.stderr, *files):
        _call(file, "flush")
    return files, found


def _close_all() -> None:
    files, found = flush_all()
    for each in found:
        if _finalizes(type(each)):
            _call(each, "__del__")
    for file in files:
        _call(file, "close")
    ctypes.CDLL(None).fflush(None)


def _member(kind: type, name: str) -> object:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)


def _is_file(kind: type) -> bool:
    """Or like one, as h5py's are, which only the end of the interpreter would close."""
    return callable(_member(kind, "flush")) and callable(_member(kind, "close"))


def _finalizes(kind: type) -> bool:
    """As a zip file does, to write its index. gRPC's objects would wait for the network."""
    finalizer = _member(kind, "__del__")
    return isinstance(finalizer, FunctionType) and not str(finalizer.__module__).startswith("grpc")


def _writes(file: object) -> bool:
    """A reader has nothing to lose, and a thread that is blocked on one holds its lock."""
    return not isinstance(file, io.IOBase) or bool(_call(file, "writable"))


def _depth(file: object) -> int:
    """A library's writer gives text, which goes through compression and a buffer to the disk."""
    layers = io.FileIO, io.BufferedWriter | io.BufferedRandom, io.BufferedIOBase, io.IOBase
    return -next((n for n, layer in enumerate(layers) if isinstance(file, layer)), len(layers))


def _call(target: object, method: str) -> Any:
    with suppress(Exception):  # usually, that it is closed already
        try:
            return getattr(target, method)()
        except OSError as error:
            if not isinstance(error, io.UnsupportedOperation | BrokenPipeError):
                print(f"could not {method} {target!r}: {error}", file=sys.__stderr__)
    return None
