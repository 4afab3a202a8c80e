"""A sweep's spec: a run spec with one more key, and the trials that come of it."""

import itertools
import json
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, get_args

from pydantic import Field, PlainSerializer, PlainValidator

from rainband.errors import LimitError, SpecError
from rainband.spec import messages
from rainband.spec.aims import Aim
from rainband.spec.documents import read_document
from rainband.spec.files import SHORTCUTS, find_files, paths_of, set_by, with_script
from rainband.spec.json_text import parse_json
from rainband.spec.limits import MAX_WORKERS, check_numbers
from rainband.spec.messages import Problem, fold
from rainband.spec.modes import MODE_KEYS, MODES, mode_name, same_mode
from rainband.spec.overrides import Sections, Tree, join
from rainband.spec.run import SECTIONS, RunSpec
from rainband.spec.scalars import LARGEST_INTEGER, Whole, one_of
from rainband.spec.section import Parent, respell
from rainband.spec.solver import idle_solver_keys
from rainband.spec.sweep.space import Point, Range, Space, draws, grid, grid_size, read_space

MAX_TRIALS = 10_000
MAX_TRIALS_BYTES = 1_000_000_000
"""Of all their specs, which are in memory together while they are validated."""
Strategy = Literal["grid", "random", "bayesian"]
Execution = Literal["simultaneous", "sequential"]
_DRAWS_PER_TRIAL = 20
"""A space that gives nothing new in so many draws for each trial is taken to be used up."""


class Goal(Aim):
    """What the trials are ranked by."""

    prefix: ClassVar[str] = "sweep.goal"


class Settings(Parent):
    """The keys under `sweep`."""

    prefix: ClassVar[str] = "sweep"

    strategy: Annotated[Strategy, one_of(get_args(Strategy))] = Field(
        default="grid", description="How the trials are chosen."
    )
    trials: Whole | None = Field(
        default=None, ge=1, le=MAX_TRIALS, description="How many, for random and bayesian."
    )
    seed: Whole = Field(default=0, ge=0, description="Seeds the choice of the trials.")
    execution: Annotated[Execution, one_of(get_args(Execution))] = Field(
        default="simultaneous", description="As many trials at a time as fit, or only one."
    )
    pool_size: Whole | None = Field(
        default=None,
        ge=1,
        le=MAX_WORKERS,
        description="The most workers that the whole sweep may hold.",
    )
    goal: Goal = Field(default_factory=Goal, description="What the trials are ranked by.")
    space: Annotated[
        Space,
        PlainValidator(read_space),
        PlainSerializer(lambda space: {key: axis.written() for key, axis in space.items()}),
    ] = Field(description="It maps dotted keys to lists of values, or to ranges.")

    @classmethod
    def _prepare(cls, data: Mapping[Any, object]) -> dict[Any, Any]:
        keys = super()._prepare(data)
        if isinstance(keys.get("goal"), str):
            keys["goal"] = {"metric": keys["goal"]}
        if isinstance(keys.get("goal"), Mapping):
            keys["goal"] = Goal._prepare(keys["goal"])
        return keys

    def _conflicts(self) -> Iterator[Problem]:
        if self.strategy != "grid":
            if self.trials is None:
                yield "sweep.trials", f"sweep.trials is missing; strategy {self.strategy} needs it"
            return
        if self.trials is not None:
            yield messages.misplaced("sweep.trials", "strategy grid", ["random", "bayesian"])
        for key in (key for key, axis in self.space.items() if isinstance(axis, Range)):
            advice = "a grid needs a list of values; a range is for random or bayesian"
            yield messages.bad_value(f"sweep.space.{key}", self.space[key].written(), advice)
        if (size := grid_size(self.space)) > MAX_TRIALS:
            points = f"{size:,}" if size <= LARGEST_INTEGER else f"over {LARGEST_INTEGER:,}"
            sentence = f"the grid has {points} points, and the limit is {MAX_TRIALS:,} trials"
            yield "sweep.space", f"{sentence}; list fewer values, or use strategy random"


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
        base, given = _split(data)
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
            if isinstance(saving, dict):  # few trials are ever trained further
                tree["checkpoint"] = {"resumable": False} | saving
            spec = RunSpec.from_dict(tree)
            if spec.min_workers > (pool := self.settings.pool_size or spec.min_workers):
                advice = f"it must be at most sweep.pool_size, which is {pool}"
                raise messages.refuse([messages.bad_value("min_workers", spec.min_workers, advice)])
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
        if problems := list(_unsearchable(self.settings)):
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


SweepSource = SweepSpec | Mapping[str, object] | str | os.PathLike[str]


def make_sweep(source: SweepSource, keys: Mapping[str, object]) -> SweepSpec:
    """From a sweep file or the same data, with dotted keys overridden, and absolute paths."""
    overrides = {SHORTCUTS.get(key, key): value for key, value in keys.items()}
    if isinstance(source, SweepSpec):
        return make_sweep(json.loads(source.to_json()), keys) if keys else source
    if isinstance(source, Mapping):
        return _resolve(source, overrides, Path())
    data = read_document(source)
    with messages.located(source, elsewhere=overrides):
        if data is None:
            raise SpecError("the file is empty; a sweep needs at least model and sweep.space")
        return _resolve(data, overrides, Path(source).parent)


_SWEEP_LAYOUT = Sections(Settings.model_fields, {"goal": Goal.model_fields})


def _resolve(data: object, overrides: Mapping[str, object], folder: Path) -> SweepSpec:
    base, given = _split(data)
    own = {key for key in overrides if fold(key.partition(".")[0]) == "sweep"}
    changes = _SWEEP_LAYOUT.settings({key.partition(".")[2]: overrides[key] for key in own})
    # The space's keys hold dots, so each is replaced whole.
    axes = {join(path[1:]): changes.pop(path) for path in list(changes) if path[0] == "space"}
    if isinstance(given, Mapping):
        given = _SWEEP_LAYOUT.lay(Settings._prepare(given), changes)
        if axes and isinstance(space := given.get("space", {}), Mapping):
            given["space"] = {**space, **axes}
    settings = Settings.model_validate(given)
    run_keys = {key: value for key, value in overrides.items() if key not in own}
    changes = SECTIONS.settings(with_script(run_keys, base.get("model")))
    if clashes := sorted(settings.space.keys() & set(map(join, changes))):
        raise messages.refuse([(key, f"{key} is swept, so it cannot be set") for key in clashes])
    sweep = SweepSpec(SECTIONS.override(base, changes), settings)
    paths = paths_of(find_files(sweep.first_trial(), folder, set_by(run_keys)))
    sweep = SweepSpec(SECTIONS.lay(sweep.base, SECTIONS.settings(paths)), settings)
    sweep.candidates()  # raises for a bad trial
    return sweep


def _split(data: object) -> tuple[Tree, object]:
    """Into the keys of a run, and what stands under `sweep`."""
    keys = respell(data, ["sweep"], "") if isinstance(data, Mapping) else {}
    if "sweep" not in keys:
        raise SpecError("a sweep is a run spec with one more key, sweep; that key is missing")
    return SECTIONS.expand(_without(keys, "sweep")), keys["sweep"]


def _unsearchable(settings: Settings) -> Iterator[Problem]:
    """The ranges that Optuna would raise on. `Settings` takes them, as a stored sweep may."""
    for key, axis in settings.space.items() if settings.strategy == "bayesian" else ():
        if not isinstance(axis, Range):
            continue
        if axis.is_whole and max(map(abs, axis.corners)) > LARGEST_INTEGER:
            advice = "bayesian needs whole numbers of 64 bits; write the ends as in 1e20"
            yield messages.bad_value(f"sweep.space.{key}", axis.written(), advice)
        elif axis.log and math.log(axis.low) == math.log(axis.high):
            advice = "with log, low and high are too close to tell apart"
            yield messages.bad_value(f"sweep.space.{key}", axis.written(), advice)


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
