"""The `enumerate` in `for i, step in enumerate(run.steps())`, whose count is in no variable."""

import ctypes
import gc
import inspect
import traceback
from itertools import islice
from types import FrameType, GeneratorType

from rainband.trainer.code.refusal import refusal
from rainband.trainer.variables.scopes import OwnCode

_COUNTING = enumerate, zip, islice
_WRAPPERS = {*_COUNTING, map, filter, tuple}


class Counters:
    """Those that are asking the caller, which is a generator, for its next item at this moment."""

    def __init__(self, code: OwnCode, trusts_generators: bool = False) -> None:
        """If it `trusts_generators`, one of the user's is taken to pass on one item at a time."""
        stack = _stack()
        self._counts: list[tuple[ctypes.c_ssize_t, int]] = []
        self._trusted: set[FrameType] = set()
        self.other = ""
        """One whose count cannot be set."""
        for each in [each for each in gc.get_objects() if type(each) in _COUNTING]:
            if frame := _waiting_for(each, stack):
                # CPython keeps the count right after the object's header.
                count = ctypes.c_ssize_t.from_address(id(each) + object.__basicsize__)
                is_users = code.has_globals(frame.f_globals)
                is_direct = type(each) is enumerate and (trusts_generators or not is_users)
                if is_direct and each.__reduce__()[1][1] == count.value:
                    self._counts.append((count, count.value))
                    self._trusted |= {frame} if is_users else set()
                else:
                    self.other = type(each).__name__

    def shift(self, by: int) -> None:
        """From the counts that they had when they were found. Only while they are still asking."""
        for count, first in self._counts:
            count.value = first + by

    def check_within(self, loop: str) -> None:
        """As the next loop inside begins. A generator that has that one too gives more items."""
        if self._trusted & _stack():
            self.other = enumerate.__name__
        self.check(loop)

    def check(self, loop: str) -> None:
        if self.other:
            raise refusal(
                f"the loop goes through {loop} inside {self.other}(), which counts only what this "
                "one worker has seen; go by step.index, and end the run with run.stop()"
            )


def _stack() -> set[FrameType]:
    return {frame for frame, _ in traceback.walk_stack(inspect.currentframe())}


def _waiting_for(iterator: object, stack: set[FrameType]) -> FrameType | None:
    for held in gc.get_referents(iterator):
        if isinstance(held, GeneratorType) and held.gi_frame in stack:
            return held.gi_frame
        is_result = type(held) is tuple and type(iterator) is not zip
        if type(held) in _WRAPPERS and not is_result and (frame := _waiting_for(held, stack)):
            return frame
    return None
