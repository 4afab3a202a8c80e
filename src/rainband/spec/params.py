"""`params`, the user's own settings: copied into the form in which JSON will deliver them.

The model file then sees the same values on the machine that submits a run as on its workers.
"""

import datetime
import math
import numbers
import os
from collections.abc import Mapping
from typing import Any

from rainband.errors import SpecError
from rainband.spec import messages
from rainband.spec.scalars import Ambiguous, doubt

MAX_DEPTH = 24
_MAX_SIZE = 1_000_000
"""In characters of text plus values, which is less than the same data takes in a file."""


def copy_params(params: object) -> dict[str, Any]:
    if not isinstance(params, Mapping):
        raise _refuse("params", params, "it must be a mapping, such as {width: 256}")
    return _Copier().mapping(params, "params", depth=1)


def _refuse(key: str, value: object, advice: str) -> SpecError:
    return messages.refuse([messages.bad_value(key, value, advice)])


class _Copier:
    def __init__(self) -> None:
        self._size = 0

    def mapping(self, items: Mapping[Any, object], key: str, depth: int) -> dict[str, Any]:
        copy = {}
        for name, value in items.items():
            if not isinstance(name, str):
                sentence = f"{key} has the key {messages.show(name)}; put it in quotes"
                raise messages.refuse([(key, f"{sentence}, since keys must be text")])
            self._size += len(name)
            copy[str.__str__(name)] = self._value(value, f"{key}.{messages.shorten(name)}", depth)
        return copy

    def _value(self, value: object, key: str, depth: int) -> object:
        self._size += 1 + (len(value) if isinstance(value, str) else 0)
        if self._size > _MAX_SIZE:
            sentence = "params is over 1 MB; keep data in a file, and give its path"
            raise messages.refuse([("params", sentence)])
        if depth > MAX_DEPTH:
            raise messages.refuse([("params", f"params is nested over {MAX_DEPTH} levels deep")])
        if isinstance(value, Mapping):
            return self.mapping(value, key, depth + 1)
        if isinstance(value, list | tuple):
            return [self._value(item, f"{key}[{i}]", depth + 1) for i, item in enumerate(value)]
        return _scalar(value, key)


def _scalar(value: object, key: str) -> object:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Ambiguous):
        raise _refuse(key, value, f"that can be read in two ways: {doubt(value)}")
    if isinstance(value, str):
        return str.__str__(value)  # The text itself, even of an enum's member.
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, numbers.Integral):
        if abs(int(value)) >= 10**100:
            raise _refuse(key, value, "it must have at most 100 digits")
        return int(value)
    if isinstance(value, numbers.Real):
        if not math.isfinite(value):
            raise _refuse(key, value, "it must be finite")
        return float(value)
    raise _refuse(key, value, "it must be text, a number, true, false, null, a list or a mapping")
