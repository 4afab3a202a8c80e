"""Tells the name of a registered model from the path of a file."""

from rainband.errors import SpecError
from rainband.spec.scalars import label

_SUFFIXES = (".py", ".yaml", ".yml", ".json")


def looks_like_a_file(text: str) -> bool:
    return "/" in text or text.lower().endswith(_SUFFIXES)


def check_model_name(name: str) -> None:
    try:
        label(name)
    except ValueError as error:
        raise SpecError(f"{name!r} cannot be a model's name: {error}") from None
    if looks_like_a_file(name):
        raise SpecError(f"{name!r} cannot be a model's name: it would be taken for a file")
