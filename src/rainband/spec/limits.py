"""Limits that a client checks before it sends, and the coordinator again when it receives."""

from rainband.errors import LimitError, SpecError
from rainband.spec.scalars import label

MAX_WORKERS = 1_024
MAX_SHARDS = 64
MAX_SPEC_BYTES = 1_000_000
MAX_BUNDLE_BYTES = 100_000_000
"""Both as a zip and unpacked."""
MAX_BUNDLE_FILES = 10_000

_SUFFIXES = (".py", ".yaml", ".yml", ".json")


def check_spec_size(spec_json: str) -> None:
    if (size := len(spec_json.encode())) > MAX_SPEC_BYTES:
        raise LimitError(
            f"the spec is {size:,} bytes, over the limit of {MAX_SPEC_BYTES:,}; "
            "put data in a file that the workers can open, and its path in params"
        )


def looks_like_a_file(text: str) -> bool:
    return "/" in text or text.lower().endswith(_SUFFIXES)


def check_model_name(name: str) -> None:
    try:
        label(name)
    except ValueError as error:
        raise SpecError(f"{name!r} cannot be a model's name: {error}") from None
    if looks_like_a_file(name):
        raise SpecError(f"{name!r} cannot be a model's name: it would be taken for a file")
