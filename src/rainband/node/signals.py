"""Signal handlers that a process keeps to itself.

`multiprocessing` ends its children with SIGTERM, and would wait for ever for one that had
inherited a handler. `SIG_IGN` would do the same, and even to a program that a child runs.
"""

import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass

_USUAL = {signal.SIGINT: signal.default_int_handler}
_HANDLED = signal.SIGHUP, signal.SIGINT, signal.SIGTERM
_forking = threading.local()


@dataclass
class _Handler:
    act: Callable[[], None]

    def __call__(self, *_: object) -> None:
        self.act()


def handle(number: signal.Signals, act: Callable[[], None]) -> None:
    assert number in _HANDLED
    signal.signal(number, _Handler(act))


def _block() -> None:
    """Python forgets a signal that reaches a child before it is through with the fork."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _restore() -> None:
    for number in _HANDLED:
        if isinstance(signal.getsignal(number), _Handler):
            signal.signal(number, _USUAL.get(number, signal.SIG_DFL))
    _unblock()


os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_restore)
