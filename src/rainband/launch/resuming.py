"""Decides whether a command may continue the run that a folder holds."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from rainband.calls.out_folder import Bookmark, OutFolder
from rainband.calls.submission import Submission
from rainband.errors import SpecError
from rainband.spec import RunSpec

_MAX_SHOWN = 60


def find_bookmark(folder: OutFolder, submission: Submission, address: str | None) -> Bookmark:
    """Raises `SpecError` unless the folder's run is the one that `submission` describes."""
    bookmark = folder.read_bookmark()
    refusal = f"cannot resume the run in {folder.path}"
    if bookmark.address and not address:
        raise SpecError(f"{refusal}: it is on a cluster; add --address {bookmark.address}")
    if address and not bookmark.address:
        raise SpecError(
            f"{refusal}: it is on the embedded cluster; leave out --address and RAINBAND_ADDRESS"
        )
    stored = RunSpec.from_dict(bookmark.spec).with_defaults().to_dict()
    given = submission.spec.with_defaults().to_dict()
    if bookmark.bundle_digest == submission.bundle_digest:
        given["model"] = stored["model"]  # the same code, wherever its folder is now
    if changes := list(_differences(stored, given, "")):
        raise SpecError(
            f"{refusal} with a different spec: {'; '.join(changes)}. Give the settings that it "
            "started with, or start again with --overwrite"
        )
    return bookmark


def _differences(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str) -> Iterator[str]:
    keys = list({**old, **new})
    if prefix in ("mode.", "solver.") and old["type"] != new["type"]:
        keys = ["type"]  # the other keys differ only because their defaults do
    for key in keys:
        was, now = old.get(key), new.get(key)
        if isinstance(was, Mapping) and isinstance(now, Mapping):
            yield from _differences(was, now, f"{prefix}{key}.")
        elif was != now:
            yield f"{prefix}{key} was {_show(was)} and is now {_show(now)}"


def _show(value: object) -> str:
    if value is None:
        return "not set"
    text = value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= _MAX_SHOWN else "..." + text[-_MAX_SHOWN:]
