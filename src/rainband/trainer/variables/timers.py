"""A reading of a clock means nothing on another machine, so it stays where it was taken."""

import os
import time
from functools import cache

import psutil

_CLOCKS = time.time, time.monotonic, time.perf_counter


def is_timer(value: object, seconds: float | None = None) -> bool:
    """Whether a clock has shown it in the last `seconds`, or else in this process's life."""
    if type(value) is not float or value.is_integer():
        return False
    if seconds is None:
        seconds = time.time() - _birth(os.getpid()) + 1
    return any(0 <= clock() - value <= seconds for clock in _CLOCKS)


@cache
def _birth(pid: int) -> float:
    return psutil.Process(pid).create_time()
