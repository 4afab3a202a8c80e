"""Limits that a client checks before it sends, and the coordinator again when it receives."""

from collections.abc import Mapping
from typing import Any

from rainband.errors import LimitError, SpecError
from rainband.spec import messages
from rainband.spec.scalars import label

MAX_WORKERS = 1_024
MAX_SHARDS = 64
MAX_EPOCHS = 10**12
MAX_THREADS = 65_536
"""Linux, as it comes, lets no process start so many."""
MAX_STARTED_THREADS = 1_024
"""What a larger `threads` comes down to, so that a run leaves others some process ids."""
MAX_FACTOR = 3.4e38
"""PyTorch refuses to scale float32 tensors by more."""
MIN_ALPHA = 1e-308
"""The servers take its reciprocal."""
MAX_PERIOD = 900_000
"""A worker's batches in one push, whose results must fit in one message."""
MAX_SPEC_BYTES = 1_000_000
MAX_NESTING = 32
"""Of the lists and mappings in a YAML or JSON file."""
TOO_DEEP = f"values are nested over {MAX_NESTING} levels deep"
MAX_ALIASED = 200_000
"""How much aliases may add to a YAML file, in characters of text plus values."""
MAX_BUNDLE_BYTES = 100_000_000
"""Both as a zip and unpacked."""
MAX_BUNDLE_FILES = 10_000

_SUFFIXES = (".py", ".yaml", ".yml", ".json")
_CEILINGS = {
    "threads": MAX_THREADS,
    "epochs": MAX_EPOCHS,
    "mode.outer_lr": MAX_FACTOR,
    "solver.lr": MAX_FACTOR,
    "solver.weight_decay": MAX_FACTOR,
    "solver.eps": MAX_FACTOR,
}


def check_numbers(spec: Mapping[str, Any]) -> None:
    """Of a spec that is being submitted. One that is stored must still be read, whatever it has."""
    problems = []
    for key, most in _CEILINGS.items():
        section, _, name = key.rpartition(".")
        value = (spec[section] if section else spec).get(name)
        if value is not None and value > most:
            problems.append(messages.bad_value(key, value, f"it must be at most {most}"))
    if 0 < (alpha := spec["mode"].get("alpha", 0)) < MIN_ALPHA:
        advice = f"it must be 0, or at least {MIN_ALPHA}"
        problems.append(messages.bad_value("mode.alpha", alpha, advice))
    if problems:
        raise messages.refuse(problems)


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
