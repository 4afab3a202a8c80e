"""The New Training form: its fields, which come from the spec's model, and what they change."""

import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from rainband.errors import SpecError
from rainband.job.code_checks import Overrides
from rainband.spec import RunSpec, messages
from rainband.spec.files import parse_value
from rainband.spec.messages import Problem
from rainband.spec.modes import MODES
from rainband.spec.overrides import DEFAULTED, KeyPath, join
from rainband.spec.run import CODE_KEYS, SECTIONS
from rainband.spec.section import Section
from rainband.spec.unset import left_to_the_script, unset_keys
from rainband_coordinator.console.form_fields import Field, field_of, written
from rainband_coordinator.console.form_mistakes import find_mistakes
from rainband_coordinator.console.form_secrets import SECRET

__all__ = ["OTHER_KEYS", "UPLOAD", "Form", "written"]

OTHER_KEYS = "other"
"""The field for lines of KEY=VALUE."""
UPLOAD = "upload"
"""The field for a file of weights. Its text is the file's name."""

_CODE = (*CODE_KEYS, "project")
_NEVER_A_LINE = (*_CODE, "name", "weights", "mode", "params", "args")
_OVERRIDDEN_HINT = "Leave it empty: the code decides."
_PARAM_HINT = "Empty is None."
_ARGS_HINT = "The script's own, as on a command line."
_CONTINUE_HINT = "RUN@STEP. Steps and epochs count from that run's start."
_RANKS_HINT = "One for each rank, or each group of ranks. The run waits for all of them."
_BASICS = {
    "workers": "Most workers",
    "gpus_per_worker": "GPUs per worker",
    "processes_per_worker": "Processes per worker",
    "compression": "Compression",
    "collect_stats": "Time breakdown",
}
_OF_RANKS = {"workers": "Workers", "max_restarts": "Most restarts"}
_GROUPS = {
    "Length and testing": {
        "epochs": "Epochs",
        "max_steps": "Most steps",
        "eval.interval": "Test interval",
        "eval.batches": "Test batches",
    },
    "Hyperparameters": {
        "batch_size": "Batch size",
        "batches_per_step": "Batches in a step",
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


class Form:
    """For a run that starts from this spec: a registered model's, or another run's."""

    def __init__(self, spec: RunSpec, overrides: Overrides | None = None) -> None:
        self.spec, self._overrides = spec, overrides or Overrides()
        self._overridden = dict(self._overrides.problems({key: 1 for key, _ in spec.solver}))
        self._unset = left_to_the_script(spec)
        self.mode = "" if "mode.type" in self._unset else spec.mode.type
        """Empty if the script is free to choose it."""
        basics = _BASICS | _OF_RANKS if spec.torchrun else _BASICS
        self.basics = [self._field(key, label) for key, label in basics.items()]
        if spec.continue_from:
            field = field_of(spec, "continue_from", "Continue from")
            self.basics.insert(0, replace(field, hint=_CONTINUE_HINT))
        if not spec.model:
            arguments = shlex.join(spec.args or [])
            arguments = arguments if arguments.isprintable() else written(spec.args)
            self.basics.append(Field("args", "args", "Arguments", arguments, hint=_ARGS_HINT))
        self.groups = {
            title: [self._field(key, label) for key, label in labels.items() if spec.applies(key)]
            for title, labels in _GROUPS.items()
        }
        self.groups["The model's params"] = [
            Field(f"params.{name}", f"params.{name}", name, written(value), hint=_PARAM_HINT)
            for name, value in spec.params.items()
            if re.fullmatch(r"[\w-]+", name)
        ]
        self.modes = {name: list(self._mode_fields(name)) for name in MODES if spec.applies("mode")}
        self._lines = {line.key: line for line in self._keys_without_a_field(spec, "")}
        self.other = "\n".join(f"{line.key}={line.initial}" for line in self._lines.values())

    def read(self, given: Mapping[str, str]) -> tuple[dict[str, Any], list[Problem]]:
        """The dotted keys that differ from the spec's own, and every mistake in the form."""
        changes: dict[str, Any] = {}
        problems: list[Problem] = []
        seen: set[KeyPath] = set()
        for key, value in list(self._read(given, problems)):
            try:
                paths = SECTIONS.settings({key: value}).keys()  # in their one proper spelling
            except SpecError as error:
                problems += [(OTHER_KEYS, sentence) for _, sentence in error.problems]
                continue
            for path in paths & seen:
                problems.append((OTHER_KEYS, f"{join(path)} is given twice; keep one"))
            if any(path[0] in _CODE for path in paths):
                problems.append((OTHER_KEYS, f"{key} cannot be set here, since the code stays"))
                continue
            seen |= paths
            changes[key] = value
        kept = {key for key, _ in _typed(given.get(OTHER_KEYS, self.other))} | set(map(join, seen))
        deleted = {key: line.default for key, line in self._lines.items() if key not in kept}
        changes = deleted | changes
        problems += find_mistakes(self.spec, changes, self._overrides, dict(problems))
        if not problems and (emptied := self._emptied(given) | deleted.keys()):
            changes[DEFAULTED] = sorted(unset_keys(self.spec.replace(changes)) | emptied)
        return changes, problems

    def secrets(self, changes: Mapping[str, object]) -> list[str]:
        """The names of those that the run would have, whatever else is wrong with the changes."""
        names = SECTIONS.settings(changes).get(("secrets",), self.spec.secrets)
        try:
            return RunSpec(model="model.py", secrets=names).secrets or []
        except SpecError:
            return self.spec.secrets or []

    def place(self, problems: list[Problem], given: Mapping[str, str]) -> dict[str, list[str]]:
        """By the name of the field that each belongs beside, or "" for none."""
        names = {field.key: field.name for field in self._fields(given)}
        names |= {key: key for key in ("", "name", "mode.type")}
        names |= {key: key for key, _ in problems if key.startswith(SECRET)}
        names["weights"] = UPLOAD if UPLOAD in given else "weights"
        names |= {key: OTHER_KEYS for key, _ in _typed(given.get(OTHER_KEYS, "")) if key}
        placed: dict[str, list[str]] = {}
        for key, sentence in problems:
            outer = ".".join(key.partition("[")[0].split(".")[:2])
            placed.setdefault(names.get(key, names.get(outer, OTHER_KEYS)), []).append(sentence)
        return placed

    def _read(
        self, given: Mapping[str, str], problems: list[Problem]
    ) -> Iterator[tuple[str, object]]:
        if name := given.get("name", "").strip():
            yield "name", name
        if (mode := given.get("mode.type", self.mode)) != self.mode:
            yield "mode.type", mode
        if UPLOAD in given:
            yield "weights", f"uploaded/{given[UPLOAD]}"
        elif (weights := given.get("weights", self.spec.weights) or None) != self.spec.weights:
            yield "weights", weights
        texts = []
        for field in self._fields(given):
            if (text := given.get(field.name, field.initial).strip()) != field.initial:
                texts.append((field.key, text, field.default))
        for key, text in _typed(given.get(OTHER_KEYS, "")):
            if not key:
                problems.append((OTHER_KEYS, f"{messages.show(text)} must have the form KEY=VALUE"))
            elif key not in self._lines or text != self._lines[key].initial:
                texts.append((key, text, None))
        for key, text, default in texts:
            try:
                yield key, _value(key, text) if text else default
            except SpecError as error:
                problems.append((key, f"{key}: {error}"))

    def _fields(self, given: Mapping[str, str]) -> list[Field]:
        """Those that count: of the modes, only the chosen one's."""
        of_mode = self.modes.get(given.get("mode.type", self.mode), [])
        return [*self.basics, *of_mode, *chain(*self.groups.values())]

    def _field(self, key: str, label: str) -> Field:
        section = key.rpartition(".")[0]
        field = field_of(getattr(self.spec, section) if section else self.spec, key, label)
        if key in self._overridden:
            field = replace(field, hint=_OVERRIDDEN_HINT)
        if key == "workers" and self.spec.torchrun:
            field = replace(field, hint=_RANKS_HINT)
        return self._for_a_script(field, is_set=key not in self._unset)

    def _mode_fields(self, name: str) -> Iterator[Field]:
        is_own = name == self.spec.mode.type
        mode = self.spec.mode if is_own else MODES[name]()
        for key in (key for key in type(mode).model_fields if key != "type"):
            field = field_of(mode, f"mode.{key}", key, name)
            yield self._for_a_script(field, is_set=is_own and field.key not in self._unset)

    def _keys_without_a_field(self, section: Section, prefix: str) -> Iterator[Field]:
        """Those that the spec sets. A section that is off by default comes and goes as one."""
        skipped = {*_NEVER_A_LINE, *(field.key for field in self._fields({}))}
        unset = unset_keys(self.spec)
        for name, value in section:
            key, default = prefix + name, type(section).model_fields[name].default
            if key in skipped or key in unset or value is None or not self.spec.applies(key):
                continue
            if key == "env":  # a line for each, so that one can be deleted
                for variable, text in value.items():
                    own = f"env.{variable}"
                    yield Field(own, own, own, written(text))
            elif isinstance(value, Section) and default is not None:
                yield from self._keys_without_a_field(value, f"{key}.")
            elif value != default or self.spec.script:
                plain = value.model_dump() if isinstance(value, Section) else value
                yield Field(key, key, key, written(plain), default)

    def _for_a_script(self, field: Field, is_set: bool) -> Field:
        """An empty field leaves its key to the script, so it must not show Rainband's default."""
        if not self.spec.script:
            return field
        choices = ("", *filter(None, field.choices)) if field.choices else ()
        return replace(field, initial=field.initial if is_set else "", choices=choices)

    def _emptied(self, given: Mapping[str, str]) -> set[str]:
        fields = (field for field in self._fields(given) if field.initial)
        return {field.key for field in fields if not given.get(field.name, field.initial).strip()}


def _value(key: str, text: str) -> object:
    is_command_line = key == "args" and not text.startswith("[")
    is_variable = key.startswith("env.") and not text.startswith('"')
    return text if is_command_line or is_variable else parse_value(text, key)


def _typed(lines: str) -> Iterator[tuple[str, str]]:
    """Each key and its text. A line of any other form comes whole, under no key."""
    for line in filter(str.strip, lines.splitlines()):
        key, equals, text = (part.strip() for part in line.partition("="))
        yield (key, text) if key and equals else ("", line)
