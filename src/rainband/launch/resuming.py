"""Decides whether a command may continue the run that a folder holds, and for how long."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from rainband.calls.out_folder import MODEL, Bookmark, OutFolder
from rainband.calls.submission import Submission
from rainband.errors import SpecError
from rainband.spec import RunSpec
from rainband.spec.overrides import DEFAULTED, join
from rainband.spec.run import CODE_KEYS

_MAX_SHOWN = 60
LENGTH = ("epochs", "max_steps")
_PLACES = (*CODE_KEYS, "project.root")

Changes = dict[str, tuple[Any, Any]]
"""By dotted key, what the run has and what the command gives."""


def find_bookmark(folder: OutFolder, submission: Submission, address: str | None) -> Bookmark:
    """Raises `SpecError` unless `submission` describes the folder's run, or a longer one."""
    bookmark = folder.read_bookmark()
    refusal = f"cannot resume the run in {folder.path}"
    if (kind := RunSpec.from_dict(bookmark.spec).code_key) != submission.spec.code_key:
        advice = f"leave out --{submission.spec.code_key}" if kind == "model" else f"use --{kind}"
        raise SpecError(f"{refusal} as another kind of code; {advice}, or choose another --out")
    changes = _changes(bookmark, submission)
    if _is_longer(changes, submission.spec):
        changes = {key: change for key, change in changes.items() if key not in LENGTH}
    elif bookmark.is_complete:
        raise SpecError(
            f"the run in {folder.path} is already complete; to train further, give a larger "
            f"--epochs or --max-steps, or start a new one with --weights {folder.path / MODEL}"
        )
    if bookmark.address and not address:
        raise SpecError(f"{refusal}: it is on a cluster; add --address {bookmark.address}")
    if address and not bookmark.address:
        raise SpecError(
            f"{refusal}: it is on the embedded cluster; leave out --address and RAINBAND_ADDRESS"
        )
    if changes:
        listed = (
            f"{k} was {_show(was)} and is now {_show(now)}" for k, (was, now) in changes.items()
        )
        raise SpecError(
            f"{refusal} with a different spec: {'; '.join(listed)}. Give the settings that it "
            "started with, or start again with --overwrite"
        )
    return bookmark


def new_length(bookmark: Bookmark, submission: Submission) -> dict[str, int]:
    """The arguments of `Run.resume` that extend the run, if the command asks for that."""
    spec = submission.spec
    if not _is_longer(_changes(bookmark, submission), spec):
        return {}
    return {key: value for key in LENGTH if (value := getattr(spec, key))}


def new_workers(bookmark: Bookmark, submission: Submission) -> int | None:
    """The argument of `Run.scale`, if the command asks for another number than the last did."""
    workers = _given(submission.spec).get("workers")
    return None if workers == _given(RunSpec.from_dict(bookmark.spec)).get("workers") else workers


def _is_longer(changes: Changes, spec: RunSpec) -> bool:
    """Whether it may be. Only the coordinator knows how many steps an epoch has."""
    limits = [changes[key] for key in LENGTH if key in changes]
    is_raised = any(None in (was, now) or now > was for was, now in limits)
    is_lowered = any(None not in (was, now) and now < was for was, now in limits)
    is_capped = all(was is None for was, _ in limits) and spec.epochs and spec.max_steps
    return bool((spec.epochs or spec.max_steps) and is_raised and not (is_lowered or is_capped))


def _changes(bookmark: Bookmark, submission: Submission) -> Changes:
    """A key has not changed if it is given as it was at first, or is what the run has anyway.

    The two differ for a key that the run's code sets, which the first command left unset.
    """
    first, spec = RunSpec.from_dict(bookmark.spec), submission.spec
    before, now = _given(first), _given(spec)
    news = {key for key in before | now if before.get(key) != now.get(key)}
    if bookmark.settled:
        news.discard("workers")  # the run has its batches_per_step, so they are only machines
    if first.requires is None:  # the project's files may have come to list some since
        news.discard("requires")
    if bookmark.bundle_digest == submission.bundle_digest:
        news -= set(_PLACES)  # the same code, wherever its folder is now
    settled = bookmark.settled or first.with_defaults().to_dict()
    settled = {"batches_per_step": settled["workers"], **settled}  # as it is by default
    return {
        key: (was, wanted)
        for key, was, wanted in _differences(settled, spec.with_defaults().to_dict(), "")
        if any(f"{each}.".startswith(f"{key}.") or key.startswith(f"{each}.") for each in news)
    }


def _given(spec: RunSpec) -> dict[str, Any]:
    """By dotted key, the values that someone has set."""
    defaulted = json.loads(spec.to_submission()).get(DEFAULTED, ())
    values = {join(path): value for path, value, _ in spec.leaves()}
    unset = {*defaulted, *spec.mode.undecided}
    return {key: value for key, value in values.items() if key not in unset}


def _differences(
    old: Mapping[str, Any], new: Mapping[str, Any], prefix: str
) -> Iterator[tuple[str, Any, Any]]:
    keys = list({**old, **new})
    if prefix in ("mode.", "solver.") and old["type"] != new["type"]:
        keys = ["type"]  # the other keys differ only because their defaults do
    for key in keys:
        was, now = old.get(key), new.get(key)
        if isinstance(was, Mapping) and isinstance(now, Mapping):
            yield from _differences(was, now, f"{prefix}{key}.")
        elif was != now:
            yield prefix + key, was, now


def _show(value: object) -> str:
    if value is None:
        return "not set"
    text = value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= _MAX_SHOWN else "..." + text[-_MAX_SHOWN:]
