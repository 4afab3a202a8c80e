"""Tells the keys that somebody set from those that a script's `prepare` is still free to set."""

import json
from typing import Any

from rainband.spec.overrides import DEFAULTED, join
from rainband.spec.run import SECTIONS, RunSpec
from rainband.spec.yaml_text import format_yaml


def unset_keys(spec: RunSpec) -> set[str]:
    """The dotted keys that have a value only by default."""
    return set(json.loads(spec.to_submission()).get(DEFAULTED, ()))


def left_to_the_script(spec: RunSpec) -> set[str]:
    """Those of them that the spec's script, if it has one, may yet set."""
    unset = unset_keys(spec) if spec.script else set()
    return {key for key in unset if not key.startswith(("project.", "priority"))}


def describe(spec: RunSpec) -> str:
    """As a spec file, in which the keys that are left to a script are comments."""
    if not (unset := left_to_the_script(spec)):
        return spec.to_yaml()
    given: dict[Any, Any] = {}
    defaults: dict[Any, Any] = {}
    for path, value, _ in spec.leaves():
        if value is not None:
            plain = list(value) if isinstance(value, tuple) else value
            (defaults if join(path) in unset else given)[path] = plain
    given_text, default_text = (format_yaml(_nested(keys)) for keys in (given, defaults))
    comments = "".join(f"# {line}\n" for line in default_text.splitlines())
    return f"{given_text}# Unless the script's rainband.prepare sets them:\n{comments}"


def _nested(leaves: dict[Any, Any]) -> dict[str, Any]:
    tree = SECTIONS.lay({}, leaves)
    return {key: tree[key] for key in RunSpec.model_fields if key in tree}
