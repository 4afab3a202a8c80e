"""What differs between runs: the keys of their specs, their code and their starting weights."""

import asyncio
import json
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rainband.errors import RainbandError
from rainband.spec.run import CODE_KEYS
from rainband.spec.unset import left_to_the_script
from rainband_coordinator.console.form import written
from rainband_coordinator.decide.records import Run
from rainband_coordinator.store.state_folder import StateFolder

_REMEMBERED_BUNDLES = 32
_DIGITS = 8

Listing = dict[str, str]
"""A checksum of each file in a bundle, by its name."""


class Cell(NamedTuple):
    text: str
    is_remark: bool = False
    """It stands in the place of a value."""


Rows = dict[str, list[Cell]]
"""A cell for each run."""

_UNSET, _UNSETTLED = Cell("not set", True), Cell("not settled", True)
_OWN = Cell("the code's own", True)
_UNKNOWN, _ABSENT = Cell("not known", True), Cell("no such file", True)


@dataclass(frozen=True)
class _Keys:
    """One run's, by dotted name. Defaults are filled in only once a worker has built the model."""

    given: Mapping[str, str]
    defaults: Mapping[str, str]
    """What those that are not given become, unless the model file has an optimizer or schedule."""
    open: frozenset[str] = frozenset()
    """Those that may yet become anything."""
    applies: Callable[[str], bool] = lambda key: True

    def cell(self, key: str) -> Cell:
        if not self.applies(key):
            return _OWN
        if key in self.open:
            return _UNSETTLED
        if key in self.defaults:
            return Cell(f"{self.defaults[key]} by default", True)
        if key in self.given:
            return Cell(self.given[key])
        return _OWN if key in ("solver.type", "solver.lr") else _UNSET

    def outcomes(self, key: str) -> set[str | None]:
        return {self.given.get(key), self.defaults.get(key, self.given.get(key))}


def spec_differences(runs: Sequence[Run]) -> Rows:
    """The keys on which they cannot agree, whatever is still to be filled in."""
    specs = [_keys_of(run) for run in runs]
    rows = {}
    for key in dict.fromkeys(key for spec in specs for key in (*spec.given, *spec.defaults)):
        judged = [spec for spec in specs if key not in spec.open and spec.applies(key)]
        if key.startswith("mode."):  # that only one mode has a key says no more than mode.type
            modes = {spec.given.get("mode.type") for spec in judged if key in spec.given}
            judged = [spec for spec in judged if spec.given.get("mode.type") in modes]
        if key != "name" and judged and not set.intersection(*(s.outcomes(key) for s in judged)):
            rows[key] = [spec.cell(key) for spec in specs]
    return rows


def _keys_of(run: Run) -> _Keys:
    try:
        spec = run.spec
    except RainbandError:  # a stored spec need not be valid
        return _Keys(_given(json.loads(run.spec_json)), {})
    given = _given(spec.to_dict())
    if spec.torchrun:
        return _Keys(given, {}, applies=lambda key: key in CODE_KEYS or spec.applies(key))
    if run.origin:
        return _Keys(given, {})
    defaults = {k: v for k, v in _given(spec.with_defaults().to_dict()).items() if k not in given}
    undecided = left_to_the_script(spec) | spec.mode.undecided
    if spec.script:
        unset = (key for key, value in _leaves(spec.to_dict()) if value is None)
        undecided |= {k for k in unset if k.startswith("solver.") or k in ("epochs", "max_steps")}
    return _Keys(given, defaults, frozenset(undecided))


def _given(spec: Mapping[str, Any]) -> dict[str, str]:
    """Only in `params` is null a value."""
    leaves = _leaves({key: value for key, value in spec.items() if value != {}})
    return {k: written(v) or "null" for k, v in leaves if v is not None or k.startswith("params.")}


def _leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in tree.items():
        key = prefix + (json.dumps(name) if "." in name else name)
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{key}.")
        else:
            yield key, value


def weights_differences(runs: Sequence[Run]) -> Rows:
    """One path can name other weights on another day."""
    digests = [run.digests.get("weights") for run in runs]
    if len(set(digests) - {None}) < 2:
        return {}
    return {"starting weights": [Cell(each[:_DIGITS]) if each else _UNKNOWN for each in digests]}


def code_differences(listings: Sequence[Listing | None]) -> Rows:
    """By file. None is a bundle that cannot be read, which is not taken for a difference."""
    known = [each for each in listings if each is not None]
    return {
        name: [
            _UNKNOWN if each is None else Cell(each[name]) if name in each else _ABSENT
            for each in listings
        ]
        for name in sorted(set().union(*known))
        if len({each.get(name) for each in known}) > 1
    }


class Bundles:
    """Lists the files inside, since two zips of the same code need not have the same digest."""

    def __init__(self, folder: StateFolder) -> None:
        self._folder = folder
        self._listings: dict[str, Listing] = {}
        """By run, the least recently used first."""

    async def listing(self, run: Run) -> Listing | None:
        if (found := self._listings.pop(run.id, None)) is None:
            try:
                found = await asyncio.to_thread(self._read, run)
            except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
                return None
        self._listings[run.id] = found
        if len(self._listings) > _REMEMBERED_BUNDLES:
            del self._listings[next(iter(self._listings))]
        return found

    def _read(self, run: Run) -> Listing:
        """A zip's directory has a checksum of each file, so nothing is unpacked."""
        with zipfile.ZipFile(self._folder.files(run).path("bundle")) as archive:
            files = (entry for entry in archive.infolist() if not entry.is_dir())
            return {entry.filename: f"{entry.CRC:08x}" for entry in files}
