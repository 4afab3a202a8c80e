"""Tells a `break` out of the user's loop from an exception, which closes a generator alike."""

import dis
import inspect

_LEAVING = ("POP_TOP", "POP_ITER")
"""What `break` and `return` drop a loop's iterator with. Neither can raise."""
_OURS = ("rainband.", "rainband_worker.", "contextlib")
"""These may drop what a failed loop has left, which is no `break`."""


def is_breaking() -> bool:
    """For a generator that is being closed. It looks at what the code that did so is executing."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(_OURS):
        frame = frame.f_back
    return frame is not None and dis.opname[frame.f_code.co_code[frame.f_lasti]] in _LEAVING
