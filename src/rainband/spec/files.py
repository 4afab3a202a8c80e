"""From what a user types, a path and some settings, to a validated spec."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path

from rainband.errors import SpecError
from rainband.spec import messages
from rainband.spec.code import place_in_bundle
from rainband.spec.documents import read_document
from rainband.spec.overrides import join
from rainband.spec.requirement_files import listed_requirements
from rainband.spec.run import CODE_KEYS, SECTIONS, RunSpec
from rainband.spec.scalars import read_unquoted
from rainband.spec.yaml_text import parse_yaml
from rainband.stores import url_in

Source = RunSpec | str | os.PathLike[str]
SHORTCUTS = {"alpha": "mode.alpha", "sync_freq": "mode.sync_freq", "lr": "solver.lr"}


def make_spec(source: Source, keys: Mapping[str, object]) -> RunSpec:
    """From the SDK's arguments, among which `alpha`, `sync_freq` and `lr` are shortcuts."""
    overrides = {SHORTCUTS.get(key, key): value for key, value in keys.items()}
    if isinstance(source, RunSpec):
        return source.replace(with_script(overrides, vars(source)))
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

    The code's file, `project.root` and `weights` must exist, and come back absolute. A relative
    path in the file starts at the file's folder; one in `overrides` starts at the working
    directory. `"script": True` among them says that the model file is a script, and
    `"torchrun": True` that it is one for torchrun.
    """
    file, overrides = Path(path), overrides or {}
    if file.suffix.lower() == ".py":
        settings = SECTIONS.settings(with_script(overrides, {"model": file}))
        return find_files(RunSpec.from_dict(SECTIONS.override({"model": file}, settings)))

    data = read_document(path)
    overridden = set_by(overrides)
    with messages.located(path, elsewhere=overridden):
        if data is None:
            raise SpecError("the file is empty; a spec needs at least model: MODEL.py")
        if isinstance(data, Mapping):
            tree = SECTIONS.expand(data)
            settings = SECTIONS.settings(with_script(overrides, tree))
            data = SECTIONS.override(tree, settings)
        return find_files(RunSpec.from_dict(data), file.parent, overridden)


def with_script(overrides: Mapping[str, object], base: Mapping[str, object]) -> dict[str, object]:
    """The overrides, in which `script=True` or `torchrun=True` has become the keys that make
    the code of the spec `base` such a script."""
    flags = {key: overrides[key] for key in CODE_KEYS[1:] if isinstance(overrides.get(key), bool)}
    others = {key: value for key, value in overrides.items() if key not in flags}
    file = next((keys[key] for keys in (others, base) for key in CODE_KEYS if keys.get(key)), None)
    kinds = {key: file for key, is_set in flags.items() if is_set and file}
    return others | dict.fromkeys(CODE_KEYS) | kinds if kinds else others


def set_by(overrides: Mapping[str, object]) -> list[str]:
    """The dotted keys whose values come from the overrides, in their proper spelling."""
    return [join(path) for path in SECTIONS.settings(with_script(overrides, {}))]


def paths_of(spec: RunSpec) -> dict[str, str]:
    """By dotted key, those that lead to the client's own files."""
    paths = {
        spec.code_key: spec.code_file,
        "project.root": spec.project.root if spec.project else None,
        "weights": None if url_in(spec.weights or "") else spec.weights_file,
    }
    return {key: path for key, path in paths.items() if path is not None}


def find_files(spec: RunSpec, folder: Path = Path(), from_here: Collection[str] = ()) -> RunSpec:
    return spec.replace(from_files(spec, folder, from_here))


def from_files(spec: RunSpec, folder: Path, from_here: Collection[str]) -> dict[str, object]:
    """Overrides that make its paths absolute, and that give `requires` what its files list.

    A relative path starts at `folder`, or at the working directory for the keys `from_here`.
    """
    found, problems = {}, []
    for key, written in paths_of(spec).items():
        try:
            path = (Path() if key in from_here else folder) / Path(written).expanduser()
            if key == "project.root":
                found[key] = path.resolve()
                advice = None if found[key].is_dir() else f"there is no folder {found[key]}"
            else:
                # The file itself may be a link, whose own name says what format it is in.
                found[key] = path.parent.resolve() / path.name
                advice = None if found[key].is_file() else f"there is no file {found[key]}"
        except (OSError, RuntimeError) as error:
            advice = f"it cannot be opened: {getattr(error, 'strerror', error)}"
        if advice:
            problems.append(messages.bad_value(key, written, advice))
    if problems:
        raise messages.refuse(problems)
    spec = spec.replace(found)
    place_in_bundle(spec.code_file, spec.project)  # raises if the project does not hold it
    paths = {key: str(path) for key, path in found.items()}
    return paths | listed_requirements(spec, Path() if "requires" in from_here else folder)


def check_same_code(name: str, registered: RunSpec, spec: RunSpec) -> None:
    """Of a run of the registered model `name`."""
    for key in (*reversed(CODE_KEYS), "project"):
        if getattr(spec, key) != getattr(registered, key):
            sentence = f"a run of {name} has that model's code, so it cannot set {key}"
            raise messages.refuse([(key, sentence)])


def parse_setting(text: str) -> tuple[str, object]:
    """The key and value of a `--set KEY=VALUE` argument. The value is read as in a spec file."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not key or not equals:
        raise SpecError(f"--set {text} must have the form KEY=VALUE, such as params.width=512")
    with messages.located(f"--set {key}"):
        return key, parse_value(value, key)


def parse_variable(text: str) -> tuple[str, str]:
    """The key and value of an `--env NAME=VALUE` argument. The value is text, as it stands."""
    name, equals, value = text.partition("=")
    if not equals:
        raise SpecError(f"--env {text} must have the form NAME=VALUE, such as HF_HOME=/data/hf")
    return f"env.{name}", value


def parse_value(text: str, key: str) -> object:
    """Only brackets and quotes start YAML syntax, so "#1", "*.png" and "a: b" stay whole."""
    return parse_yaml(text, key) if text.startswith(("[", "{", '"', "'")) else read_unquoted(text)
