"""The New Training form: its fields, which come from the spec's model, and what they change."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from rainband.errors import SpecError
from rainband.job.unset import left_to_the_script, unset_keys
from rainband.spec import RunSpec, messages
from rainband.spec.files import parse_value
from rainband.spec.messages import Problem
from rainband.spec.modes import MODES
from rainband.spec.overrides import DEFAULTED, KeyPath, join
from rainband.spec.run import SECTIONS

OTHER_KEYS = "other"
"""The field for lines of KEY=VALUE."""

_PARAM_HINT = "Empty is None."
_ARGS_HINT = "The script's own, as on a command line."
_BASICS = {
    "workers": "Most workers",
    "gpus_per_worker": "GPUs per worker",
    "collect_stats": "Time breakdown",
}
_GROUPS = {
    "Length and testing": {
        "epochs": "Epochs",
        "max_steps": "Most steps",
        "eval.interval": "Test interval",
        "eval.batches": "Test batches",
    },
    "Hyperparameters": {
        "batch_size": "Batch size",
        "solver.type": "Optimizer",
        "solver.lr": "Learning rate",
        "solver.momentum": "Momentum",
        "solver.weight_decay": "Weight decay",
        "solver.lr_policy": "Rate policy",
        "solver.gamma": "Gamma",
        "solver.power": "Power",
        "solver.step_size": "Step size",
        "solver.step_values": "Step values",
        "solver.warmup_steps": "Warm-up steps",
        "seed": "Seed",
    },
}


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


class Form:
    """For a run of the registered model that has this spec."""

    def __init__(self, spec: RunSpec) -> None:
        self.spec = spec
        self._unset = left_to_the_script(spec)
        self.mode = "" if "mode.type" in self._unset else spec.mode.type
        """Empty if the script is free to choose it."""
        self.basics = [self._field(key, label) for key, label in _BASICS.items()]
        if spec.script:
            arguments = shlex.join(spec.args or [])
            self.basics.append(Field("args", "args", "Arguments", arguments, hint=_ARGS_HINT))
        self.groups = {
            title: [self._field(key, label) for key, label in labels.items()]
            for title, labels in _GROUPS.items()
        }
        self.groups["The model's params"] = [
            Field(f"params.{name}", f"params.{name}", name, written(value), hint=_PARAM_HINT)
            for name, value in spec.params.items()
            if re.fullmatch(r"[\w-]+", name)
        ]
        self.modes = {name: list(self._mode_fields(name)) for name in MODES}

    def changes(self, given: Mapping[str, str]) -> dict[str, Any]:
        """The dotted keys that differ from the model's own. The spec must accept them."""
        changes: dict[str, Any] = {}
        problems: list[Problem] = []
        seen: set[KeyPath] = set()
        try:
            for key, value in list(self._read(given, problems)):
                paths = SECTIONS.settings({key: value}).keys()  # in their one proper spelling
                for path in paths & seen:
                    problems.append((OTHER_KEYS, f"{join(path)} is given twice; keep one"))
                seen |= paths
                changes[key] = value
            changed = self.spec.replace(changes)
            if self.spec.script and (emptied := self._emptied(given)):
                changes[DEFAULTED] = sorted(unset_keys(changed) | emptied)
        except SpecError as error:
            problems += error.problems
        if problems:
            raise messages.refuse(problems)
        return changes

    def place(self, problems: list[Problem], given: Mapping[str, str]) -> dict[str, list[str]]:
        """By the name of the field that each belongs beside, or "" for none."""
        names = {field.key: field.name for field in self._fields(given)}
        names |= {key: key for key in ("name", "weights", "mode.type", OTHER_KEYS)}
        typed = [line.partition("=")[0].strip() for line in given.get(OTHER_KEYS, "").splitlines()]
        names |= dict.fromkeys(filter(None, typed), OTHER_KEYS)
        placed: dict[str, list[str]] = {}
        for key, sentence in problems:
            outer = ".".join(key.partition("[")[0].split(".")[:2])
            placed.setdefault(names.get(key) or names.get(outer, ""), []).append(sentence)
        return placed

    def _read(
        self, given: Mapping[str, str], problems: list[Problem]
    ) -> Iterator[tuple[str, object]]:
        if name := given.get("name", "").strip():
            yield "name", name
        if (mode := given.get("mode.type", self.mode)) != self.mode:
            yield "mode.type", mode
        if (weights := given.get("weights", self.spec.weights) or None) != self.spec.weights:
            yield "weights", weights
        texts = []
        for field in self._fields(given):
            if (text := given.get(field.name, field.initial).strip()) != field.initial:
                texts.append((field.key, text, field.default))
        for line in filter(str.strip, given.get(OTHER_KEYS, "").splitlines()):
            key, equals, text = (part.strip() for part in line.partition("="))
            if key and equals:
                texts.append((key, text, None))
            else:
                problems.append((OTHER_KEYS, f"{messages.show(line)} must have the form KEY=VALUE"))
        for key, text, default in texts:
            try:
                is_command_line = key == "args" and not text.startswith("[")
                yield (
                    key,
                    (text if is_command_line else parse_value(text, key)) if text else default,
                )
            except SpecError as error:
                problems.append((key, f"{key}: {error}"))

    def _fields(self, given: Mapping[str, str]) -> list[Field]:
        """Those that count: of the modes, only the chosen one's."""
        of_mode = self.modes.get(given.get("mode.type", self.mode), [])
        return [*self.basics, *of_mode, *chain(*self.groups.values())]

    def _field(self, key: str, label: str) -> Field:
        section = key.rpartition(".")[0]
        field = _field(getattr(self.spec, section) if section else self.spec, key, label)
        return self._for_a_script(field, is_set=key not in self._unset)

    def _mode_fields(self, name: str) -> Iterator[Field]:
        is_own = name == self.spec.mode.type
        mode = self.spec.mode if is_own else MODES[name]()
        for key in (key for key in type(mode).model_fields if key != "type"):
            field = _field(mode, f"mode.{key}", key, name)
            yield self._for_a_script(field, is_set=is_own and field.key not in self._unset)

    def _for_a_script(self, field: Field, is_set: bool) -> Field:
        """An empty field leaves its key to the script, so it must not show Rainband's default."""
        if not self.spec.script:
            return field
        choices = ("", *filter(None, field.choices)) if field.choices else ()
        return replace(field, initial=field.initial if is_set else "", choices=choices)

    def _emptied(self, given: Mapping[str, str]) -> set[str]:
        fields = (field for field in self._fields(given) if field.initial)
        return {field.key for field in fields if not given.get(field.name, field.initial).strip()}


def written(value: object) -> str:
    """A value as someone would type it."""
    if value is None:
        return ""
    is_plain = isinstance(value, str) and value[:1].isalpha() and value.isprintable()
    if is_plain and type(parse_value(str(value), "")) is str and value == str(value).strip():
        return str(value)
    return json.dumps(value)


def _field(section: BaseModel, key: str, label: str, mode: str = "") -> Field:
    own = key.rpartition(".")[2]
    about = type(section).model_fields[own]
    choices = tuple(_choices(about.annotation))
    return Field(
        name=f"{mode}.{own}" if mode else key,
        key=key,
        label=label,
        initial=written(getattr(section, own)),
        default=about.default,
        hint=(about.description or "").replace("`", ""),
        choices=("", *choices) if choices and about.default is None else choices,
    )


def _choices(annotation: object) -> Iterator[str]:
    if annotation is bool:
        yield from ("false", "true")
    elif get_origin(annotation) is Literal:
        yield from get_args(annotation)
    else:
        for inner in get_args(annotation):
            yield from _choices(inner)
