"""The wording of spec errors: what was wrong, where, and what is allowed."""

import difflib
import json
import os
import reprlib
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from pydantic.fields import FieldInfo

from rainband.errors import SpecError

Problem = tuple[str, str]
"""A dotted key, and a sentence that names it."""

_MOST_SHOWN = 10
_LONGEST_VALUE = 60


def refuse(problems: Sequence[Problem]) -> SpecError:
    """One error with a line for each problem."""
    return _error([sentence for _, sentence in problems], problems)


@contextmanager
def located(source: str | os.PathLike[str], elsewhere: Iterable[str] = ()) -> Iterator[None]:
    """Errors name the file on each line, except for the keys whose values came from `elsewhere`."""
    try:
        yield
    except SpecError as error:
        given, name = tuple(f"{key}." for key in elsewhere), os.fspath(source)
        lines = [
            sentence if f"{key.partition('[')[0]}.".startswith(given) else f"{name}: {sentence}"
            for key, sentence in error.problems
        ]
        raise _error(lines, error.problems) from None


def _error(lines: list[str], problems: Sequence[Problem]) -> SpecError:
    if len(lines) > _MOST_SHOWN:
        lines = [*lines[:_MOST_SHOWN], f"and {len(lines) - _MOST_SHOWN} more"]
    return SpecError("\n".join(lines), problems)


def bad_value(key: str, value: object, advice: str) -> Problem:
    return key, f"{key or 'the spec'} is {show(value)}; {advice}"


def misplaced(key: str, chosen: str, applies_to: Iterable[str]) -> Problem:
    return key, f"{key} does not apply to {chosen}; it applies to {listing(applies_to, 'and')}"


def unknown_key(prefix: str, key: object, known: Mapping[str, str], own: Iterable[str]) -> Problem:
    """`known` maps what someone may have meant to type to the dotted key that it stands for."""
    full = dotted(prefix, shorten(str(key)))
    match = nearest(str(key), known)
    if match is None:
        advice = f"the keys here are {listing(own, 'and')}"
    elif known[match] == full:
        advice = "write it nested, as {}: {{{}: ...}}".format(*full.split(".", 1))
    else:
        advice = f"did you mean {known[match]}?"
    return full, f"{full} is not a known key; {advice}"


def fold(name: str) -> str:
    """What is left of a key or name once its spelling is set aside: `syncFreq` is `sync_freq`."""
    return unicodedata.normalize("NFKC", name).strip().casefold().replace("_", "").replace("-", "")


def nearest(word: str, options: Iterable[str]) -> str | None:
    folded = {fold(option): option for option in options}
    matches = difflib.get_close_matches(fold(shorten(word)), folded, n=1, cutoff=0.65)
    return folded[matches[0]] if matches else None


def dotted(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key


def listing(words: Iterable[str], conjunction: str) -> str:
    *others, last = words
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def shorten(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."


def show(value: object) -> str:
    """A value as it would be written in a spec file, cut short if it is long."""
    if value is None:
        return "empty"
    if isinstance(value, str):
        return json.dumps(shorten(value), ensure_ascii=not value.isprintable())
    if isinstance(value, bool):
        return str(value).lower()
    try:
        # reprlib raises in some Pythons, and in others describes the object.
        return shorten(repr(value) if isinstance(value, int) else reprlib.repr(value))
    except ValueError:  # Python will not print an integer of thousands of digits.
        return "too long to show"


def allowed_range(field: FieldInfo) -> str:
    """A field's bounds in words, such as "between 0 and 1"."""
    words = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
    bounds = {
        kind: getattr(constraint, kind)
        for kind in words
        for constraint in field.metadata
        if hasattr(constraint, kind)
    }
    if bounds.keys() == {"ge", "le"}:
        return f"between {bounds['ge']} and {bounds['le']}"
    return " and ".join(f"{words[kind]} {bound}" for kind, bound in bounds.items())
