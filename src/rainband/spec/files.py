"""From what a user types, a path and some settings, to a validated spec."""

import os
from collections.abc import Mapping
from pathlib import Path

from rainband.errors import SpecError
from rainband.spec import messages
from rainband.spec.documents import read_document
from rainband.spec.documents.yaml_text import parse_yaml
from rainband.spec.overrides import join
from rainband.spec.run import SECTIONS, RunSpec
from rainband.spec.scalars import read_unquoted

Source = RunSpec | str | os.PathLike[str]
SHORTCUTS = {"alpha": "mode.alpha", "sync_freq": "mode.sync_freq", "lr": "solver.lr"}


def make_spec(source: Source, keys: Mapping[str, object]) -> RunSpec:
    """From the SDK's arguments, among which `alpha`, `sync_freq` and `lr` are shortcuts."""
    overrides = {SHORTCUTS.get(key, key): value for key, value in keys.items()}
    if isinstance(source, RunSpec):
        return source.replace(overrides)
    if not isinstance(source, str | os.PathLike):
        raise SpecError(
            "a run starts from the path of a model file or a spec file, or from a RunSpec, "
            f"not from a {type(source).__name__}"
        )
    return load_spec(source, overrides)


def load_spec(
    path: str | os.PathLike[str], overrides: Mapping[str, object] | None = None
) -> RunSpec:
    """The spec for a model file (`.py`) or in a YAML or JSON file, with dotted keys overridden.

    `model` and `weights` must exist, and come back absolute. A relative path in the file starts
    at the file's folder; one in `overrides` starts at the working directory.
    """
    file = Path(path)
    settings = SECTIONS.settings(overrides or {})
    if file.suffix.lower() == ".py":
        spec = RunSpec.from_dict(SECTIONS.override({"model": file}, settings))
        return find_files(spec, {})

    data = read_document(path)
    overridden = [join(key) for key in settings]
    with messages.located(path, elsewhere=overridden):
        if data is None:
            raise SpecError("the file is empty; a spec needs at least model: MODEL.py")
        if isinstance(data, Mapping):
            data = SECTIONS.override(SECTIONS.expand(data), settings)
        folders = {key: file.parent for key in ("model", "weights") if key not in overridden}
        return find_files(RunSpec.from_dict(data), folders)


def find_files(spec: RunSpec, folders: Mapping[str, Path]) -> RunSpec:
    """`folders` says where a relative `model` or `weights` starts, if not here."""
    found, problems = {}, []
    for key, written in (("model", spec.model), ("weights", spec.weights_file)):
        if written is None:
            continue
        try:
            path = folders.get(key, Path()) / Path(written).expanduser()
            # The file itself may be a link, whose own name says what format it is in.
            found[key] = path.parent.resolve() / path.name
            advice = None if found[key].is_file() else f"there is no file {found[key]}"
        except (OSError, RuntimeError) as error:
            advice = f"it cannot be opened: {getattr(error, 'strerror', error)}"
        if advice:
            problems.append(messages.bad_value(key, written, advice))
    if problems:
        raise messages.refuse(problems)
    return spec.replace(found)


def parse_setting(text: str) -> tuple[str, object]:
    """The key and value of a `--set KEY=VALUE` argument. The value is read as in a spec file."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not key or not equals:
        raise SpecError(f"--set {text} must have the form KEY=VALUE, such as params.width=512")
    with messages.located(f"--set {key}"):
        return key, parse_value(value, key)


def parse_value(text: str, key: str) -> object:
    """Only brackets and quotes start YAML syntax, so "#1", "*.png" and "a: b" stay whole."""
    return parse_yaml(text, key) if text.startswith(("[", "{", '"', "'")) else read_unquoted(text)
