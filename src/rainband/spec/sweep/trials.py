"""The trials of a sweep: each is its run spec with one point of the space laid on top."""

import itertools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple

from rainband.errors import LimitError, SpecError
from rainband.spec import messages
from rainband.spec.json_text import parse_json
from rainband.spec.limits import check_numbers
from rainband.spec.modes import MODE_KEYS, MODES, mode_name, same_mode
from rainband.spec.overrides import Tree, join
from rainband.spec.run import SECTIONS, RunSpec
from rainband.spec.section import respell
from rainband.spec.solver import idle_solver_keys
from rainband.spec.sweep.settings import MAX_TRIALS, Settings, unsearchable
from rainband.spec.sweep.space import Point, draws, grid, grid_size

MAX_TRIALS_BYTES = 1_000_000_000
"""Of all their specs, which are in memory together while they are validated."""
_DRAWS_PER_TRIAL = 20
"""A space that gives nothing new in so many draws for each trial is taken to be used up."""


class Candidate(NamedTuple):
    point: Point
    values: dict[str, Any]
    """The swept keys that apply to it."""
    spec: RunSpec


@dataclass(frozen=True)
class SweepSpec:
    base: Tree
    """The keys of a run. They need not be a valid spec before a trial's values are added."""
    settings: Settings

    @classmethod
    def from_dict(cls, data: object) -> "SweepSpec":
        base, given = split_keys(data)
        return cls(base, Settings.model_validate(given))

    @classmethod
    def from_json(cls, text: str) -> "SweepSpec":
        return cls.from_dict(parse_json(text))

    def to_json(self) -> str:
        return json.dumps(self.base | {"sweep": self.settings.model_dump()}, default=_plain)

    def candidate(self, point: Point) -> Candidate:
        """Raises `SpecError` if the point gives no valid run."""
        values = {key: axis.at(point[key]) for key, axis in self.settings.space.items()}
        try:
            tree = self._tree(values)
            idle = self._idle_keys(tree)
            for section, name in idle:
                tree[section] = _without(tree[section], name)
            saving = tree.get("checkpoint", {})
            # Few trials are ever trained further.
            if isinstance(saving, dict) and not tree.get("torchrun"):
                tree["checkpoint"] = {"resumable": False} | saving
            spec = RunSpec.from_dict(tree)
            key = "workers" if spec.torchrun else "min_workers"
            fewest, size = getattr(spec, key), spec.processes_of(1)
            if fewest * size > (pool := self.settings.pool_size or fewest * size):
                subject = "it" if size == 1 else f"in groups of {size}, its processes"
                advice = f"{subject} must be at most sweep.pool_size, which is {pool}"
                raise messages.refuse([messages.bad_value(key, fewest, advice)])
        except SpecError as error:
            trial = ", ".join(f"{key} {messages.show(value)}" for key, value in values.items())
            problems = [
                (key, f"{text} (in the trial with {trial})") for key, text in error.problems
            ]
            raise messages.refuse(problems) from None
        data, dropped = spec.to_dict(), set(map(join, idle))
        values = {
            key: reduce(dict.__getitem__, key.split("."), data)
            for key in values
            if key not in dropped
        }
        return Candidate(point, values, spec)

    def candidates(self) -> list[Candidate]:
        """The trials, validated, with equal ones merged.

        For `bayesian`, whose trials are not known yet, these are the corners of the space.
        """
        return self._candidates

    @cached_property
    def _candidates(self) -> list[Candidate]:
        if problems := list(unsearchable(self.settings)):
            raise messages.refuse(problems)
        found: dict[str, Candidate] = {}
        room = MAX_TRIALS_BYTES
        for candidate in map(self.candidate, self._points()):
            check_numbers(data := candidate.spec.to_dict())
            if (room := room - len(json.dumps(data))) < 0:
                raise LimitError(
                    f"the trials' specs come to over {MAX_TRIALS_BYTES:,} bytes; "
                    "put data in a file that the workers can open, and its path in params"
                )
            found.setdefault(json.dumps(candidate.values, sort_keys=True), candidate)
            if len(found) == self.settings.trials and self.settings.strategy == "random":
                break
        self._check_every_key_applies()
        return list(found.values())

    def first_trial(self) -> RunSpec:
        """It has the name and the files that all trials share."""
        return self.candidate(next(self._points())).spec

    def _points(self) -> Iterator[Point]:
        settings = self.settings
        if settings.strategy == "random" or grid_size(settings.space) > MAX_TRIALS:
            most = _DRAWS_PER_TRIAL * (settings.trials or 1)
            drawn = itertools.islice(draws(settings.space, settings.seed), most)
            return _distinct(drawn)
        return grid(settings.space)

    def _tree(self, values: Mapping[str, object]) -> Tree:
        settings, base = SECTIONS.settings(values), self.base
        mode = base.get("mode")
        named = mode.get("type") if isinstance(mode, dict) else None
        if mode and named and not same_mode(named, settings.get(("mode", "type"), named)):
            base = base | {"mode": _without(mode, "sync_freq")}  # its unit is that mode's own
        return SECTIONS.lay(base, settings)

    def _idle_keys(self, tree: Tree) -> set[tuple[str, str]]:
        """Those that are there for the other modes or solvers of the sweep."""
        swept, idle = self.settings.space.keys(), set()
        mode, solver = tree.get("mode"), tree.get("solver")
        if swept & {"mode", "mode.type"} and isinstance(mode, dict):
            own = MODES[mode_name(mode.get("type", "synchronous"))].model_fields
            idle |= {("mode", key) for key in mode if key in MODE_KEYS and key not in own}
        if swept & {"solver", "solver.type", "solver.lr_policy"} and isinstance(solver, dict):
            idle |= {("solver", key) for key in idle_solver_keys(solver)}
        return idle

    def _check_every_key_applies(self) -> None:
        space = self.settings.space
        first = {key: axis.at(axis.corners[0]) for key, axis in space.items()}
        kinds = space.keys() & {"mode", "mode.type", "solver", "solver.type", "solver.lr_policy"}
        if grid_size({key: space[key] for key in kinds}) > MAX_TRIALS:
            return  # too many to go through, and a key that applies to none does no harm
        trees = (
            self._tree(first | {key: space[key].at(position) for key, position in point.items()})
            for point in grid({key: space[key] for key in kinds})
        )
        if unused := sorted(map(join, set.intersection(*map(self._idle_keys, trees)))):
            raise messages.refuse([(key, f"{key} applies to none of the trials") for key in unused])


def split_keys(data: object) -> tuple[Tree, object]:
    """Into the keys of a run, and what stands under `sweep`."""
    keys = respell(data, ["sweep"], "") if isinstance(data, Mapping) else {}
    if "sweep" not in keys:
        raise SpecError("a sweep is a run spec with one more key, sweep; that key is missing")
    return SECTIONS.expand(_without(keys, "sweep")), keys["sweep"]


def _distinct(points: Iterator[Point]) -> Iterator[Point]:
    seen = set()
    for point in points:
        if (position := tuple(point.values())) not in seen:
            seen.add(position)
            yield point


def _without(keys: Tree, name: str) -> Tree:
    return {key: value for key, value in keys.items() if key != name}


def _plain(value: object) -> object:
    """What the SDK takes and JSON lacks, as `params` would deliver it."""
    return RunSpec(model="-", params={"value": value}).params["value"]
