"""Single values, read as people write them. Where two readings are plausible, none is guessed.

The validators raise `ValueError` with the second half of a message: "it must be a number".
"""

import math
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Annotated, Literal

from pydantic import BeforeValidator

from rainband.spec.messages import fold, listing, nearest

LARGEST_INTEGER = 2**63 - 1
"""Whole numbers travel between the services as signed 64-bit fields."""

_INTEGER = re.compile(r"[-+]?(\d{1,100}|\d{1,3}(_\d{3}){1,30})", re.ASCII)
_FLOAT = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_NOT_FINITE = re.compile(r"[-+]?\.inf|\.nan", re.IGNORECASE)
_LEADING_ZERO = re.compile(r"[-+]?0\d+", re.ASCII)
_THOUSANDS_POINT = re.compile(r"[-+]?[1-9]\d{0,2}\.000", re.ASCII)
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?", re.ASCII)
_THOUSANDS_COMMAS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+", re.ASCII)
# Narrower than str.isprintable, which also rejects no-break spaces and the joiner inside emoji.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\ud800-\udfff]")
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Ambiguous(str):
    """Unquoted text such as `no`, `010` or `0,5`, which only its key's type can settle."""


def read_unquoted(text: str) -> object:
    """The value of an unquoted scalar: YAML 1.2's, or `Ambiguous` where readers disagree."""
    lowered = text.lower()
    if lowered in ("", "~", "null"):
        return None
    if lowered in ("true", "false"):
        return _TRUTH[lowered]
    if doubt(text) is not None:
        return Ambiguous(text)
    if _NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    parsed = _parse_number(text)
    return text if parsed is None else parsed


def doubt(text: str) -> str | None:
    """How to write `text` so that it has one meaning, or None if it has only one already."""
    if text.lower() in _TRUTH:
        return f"write {str(_TRUTH[text.lower()]).lower()}, or put it in quotes if it is text"
    if _LEADING_ZERO.fullmatch(text):
        return "drop the leading zero, or put it in quotes if it is text"
    if _THOUSANDS_POINT.fullmatch(text):
        return f"write {text[:-4]} or {text.replace('.', '')}, whichever is meant"
    if _DECIMAL_COMMA.fullmatch(text):
        return f"{comma_advice(text)}; put a list in brackets and text in quotes"
    return None


def comma_advice(text: str) -> str:
    if not _THOUSANDS_COMMAS.fullmatch(text):
        return f"a number takes a point, not a decimal comma: write {text.replace(',', '.')}"
    if text.count(",") > 1 or text.endswith(",000"):
        return _without_commas(text)
    return f"{_without_commas(text)}, or {text.replace(',', '.')} if that is a decimal comma"


def _without_commas(text: str) -> str:
    return f"a number takes no commas: write {text.replace(',', '')}"


def _parse_number(text: str) -> int | float | None:
    text = text.replace("\N{MINUS SIGN}", "-")
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else None


def _numeric(value: object, kind: str) -> int | float:
    if isinstance(value, str):
        text = value.strip()
        if _DECIMAL_COMMA.fullmatch(text) or _THOUSANDS_COMMAS.fullmatch(text):
            raise ValueError(comma_advice(text))
        value = _parse_number(text)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ValueError(f"it must be {kind}")
    exact = int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(exact, float) and not math.isfinite(exact):
        raise ValueError("it must be finite")
    return exact


def number(value: object) -> float:
    try:
        return float(_numeric(value, "a number"))
    except OverflowError:
        raise ValueError("it must be finite") from None


def whole(value: object) -> int:
    text = value.strip() if isinstance(value, str) else ""
    if _THOUSANDS_POINT.fullmatch(text):
        raise ValueError(doubt(text))
    if "," in text:  # with a point in its place, it would be refused again
        is_grouped = _THOUSANDS_COMMAS.fullmatch(text)
        raise ValueError(_without_commas(text) if is_grouped else "it must be a whole number")
    exact = _numeric(value, "a whole number")
    if exact != int(exact):
        raise ValueError("it must be a whole number")
    if exact > LARGEST_INTEGER:
        raise ValueError(f"it must be at most {LARGEST_INTEGER}")
    return int(exact)


def flag(value: object) -> bool:
    word = str(value).strip().lower() if isinstance(value, str | bool) else ""
    if word not in _TRUTH:
        raise ValueError("it must be true or false")
    return _TRUTH[word]


def label(value: object) -> str:
    """Text that is shown in listings, and so must not hold line breaks or terminal escapes."""
    if isinstance(value, int) and not isinstance(value, bool):
        value = str(value)
    if not isinstance(value, str):
        raise ValueError("it must be text; put it in quotes")
    if not value.strip() or len(value) > 200 or _UNPRINTABLE.search(value):
        raise ValueError("it must be 1 to 200 printable characters")
    return str(value)


def file_path(value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise ValueError("it must be the path of a file")
    return text.replace(os.sep, "/")  # a cluster takes a file's name from a path from Windows too


def choose(value: object, names: Iterable[str], aliases: Mapping[str, str] | None = None) -> str:
    """The one of `names` that `value` spells."""
    names = list(names)
    spellings = {fold(name): name for name in names} | dict(aliases or {})
    advice = f"it must be {listing(names, 'or')}"
    if isinstance(value, str):
        if fold(value) in spellings:
            return spellings[fold(value)]
        if match := nearest(value, spellings):
            advice += f"; did you mean {spellings[match]}?"
    raise ValueError(advice)


def one_of(names: Iterable[str]) -> BeforeValidator:
    """Lets a `Literal` field take its names in any spelling."""
    choices = tuple(names)
    return BeforeValidator(lambda value: choose(value, choices))


def count_or_auto(least: int) -> BeforeValidator:
    def read(value: object) -> object:
        if value is None or (isinstance(value, str) and fold(value) == "auto"):
            return value and "auto"
        with suppress(ValueError):
            if (count := whole(value)) >= least:
                return count
        raise ValueError(f"it must be auto, or a whole number from {least} up")

    return BeforeValidator(read)


Count = int | Literal["auto"]
Number = Annotated[float, BeforeValidator(number)]
Whole = Annotated[int, BeforeValidator(whole)]
Flag = Annotated[bool, BeforeValidator(flag)]
Label = Annotated[str, BeforeValidator(label)]
FilePath = Annotated[str, BeforeValidator(file_path)]
