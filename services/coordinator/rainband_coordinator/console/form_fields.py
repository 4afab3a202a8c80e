"""One field of the form, as the spec's model describes its key."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args, get_origin

from pydantic import BaseModel

from rainband.spec.files import parse_value


@dataclass(frozen=True)
class Field:
    name: str
    """In the form. It differs from `key` for a mode's keys, which several modes may share."""
    key: str
    label: str
    initial: str
    default: object = None
    """What the key becomes if the field is emptied."""
    hint: str = ""
    choices: tuple[str, ...] = ()


def written(value: object) -> str:
    """A value as someone would type it."""
    if value is None:
        return ""
    is_plain = isinstance(value, str) and value[:1].isalpha() and value.isprintable()
    if is_plain and type(parse_value(str(value), "")) is str and value == str(value).strip():
        return str(value)
    return json.dumps(value)


def field_of(section: BaseModel, key: str, label: str, mode: str = "") -> Field:
    own = key.rpartition(".")[2]
    about = type(section).model_fields[own]
    kinds = list(_kinds(about.annotation))
    choices = () if int in kinds else tuple(word for kind in kinds for word in _words(kind))
    return Field(
        name=f"{mode}.{own}" if mode else key,
        key=key,
        label=label,
        initial=written(getattr(section, own)),
        default=about.default,
        hint=(about.description or "").replace("`", ""),
        choices=("", *choices) if choices and about.default is None else choices,
    )


def _kinds(annotation: object) -> Iterator[object]:
    if get_origin(annotation) is Literal or not get_args(annotation):
        yield annotation
    else:
        for inner in get_args(annotation):
            yield from _kinds(inner)


def _words(kind: object) -> tuple[str, ...]:
    return ("false", "true") if kind is bool else get_args(kind)
