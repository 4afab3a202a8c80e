"""The keys that say what travels with a run's code, and what that code is started with."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath, PureWindowsPath
from typing import Annotated, Any, ClassVar

from packaging.requirements import InvalidRequirement, Requirement
from pydantic import BeforeValidator, Field

from rainband.spec.messages import Problem, bad_value, refuse, show
from rainband.spec.scalars import FilePath
from rainband.spec.section import Section

_PLACEHOLDER = re.compile(r"\{params\.([\w-]+)\}")
_OUR_VARIABLES = ("CUDA_VISIBLE_DEVICES", "GRPC_ENABLE_FORK_SUPPORT")
_ONLY_NAMES = (
    "secrets takes only names, as in --secret HF_TOKEN; each value comes from your environment"
)


def _texts(value: object) -> list[str]:
    """One item may stand for a list of it."""
    items = list(value) if isinstance(value, list | tuple) else [value]
    items = [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items]
    for item in items:
        if isinstance(item, bool) or not isinstance(item, str | int | float) or "\0" in str(item):
            raise ValueError(f"it must be a list of texts, and {show(item)} is none; quote it")
    return [str(item) for item in items]


def _arguments(value: object) -> list[str]:
    return _texts(shlex.split(value) if isinstance(value, str) else value)


def _requirements(value: object) -> list[str]:
    for text in (texts := _texts(value)):
        try:
            if not names_a_file(text):
                Requirement(text)
        except InvalidRequirement:
            raise ValueError(f"{show(text)} is not a requirement, such as peft>=0.10") from None
    return texts


def names_a_file(requirement: str) -> bool:
    """One that lists requirements. The client puts those in its place."""
    return requirement.lower().endswith((".txt", ".toml")) and "@" not in requirement


def _variable_names(value: object) -> list[str]:
    for name in (names := list(dict.fromkeys(_texts(value)))):
        if "=" in name:  # not repeated, since what follows may be a secret
            raise refuse([("secrets", _ONLY_NAMES)])
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise ValueError(f"{show(name)} is not a variable's name, such as HF_HOME")
        if name.startswith("RAINBAND_") or name in _OUR_VARIABLES:
            raise ValueError(f"Rainband sets {name} itself")
    return names


def _secret_names(value: object) -> list[str]:
    if isinstance(value, Mapping):
        raise refuse([("secrets", _ONLY_NAMES)])
    return _variable_names(value)


def _variables(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise ValueError("it must be a mapping, such as {HF_HOME: /data/hf}")
    given = {name: item for name, item in value.items() if item is not None}
    for name, item in given.items():
        is_text = isinstance(item, str | os.PathLike) and "\0" not in os.fspath(item)
        if not (is_text or isinstance(item, int)):  # a float has lost its spelling, as 1.10 has
            raise ValueError(f"{name} must be text; put it in quotes")
    texts = (str(item).lower() if isinstance(item, bool) else str(item) for item in given.values())
    return dict(zip(_variable_names(list(given)), texts, strict=True))


Texts = Annotated[list[str], BeforeValidator(_texts)]
Arguments = Annotated[list[str], BeforeValidator(_arguments)]
Requirements = Annotated[list[str], BeforeValidator(_requirements)]
Variables = Annotated[dict[str, str], BeforeValidator(_variables)]
SecretNames = Annotated[list[str], BeforeValidator(_secret_names)]


def placeholders(arguments: list[str]) -> list[str]:
    """The `params` that they name."""
    return [name for argument in arguments for name in _PLACEHOLDER.findall(argument)]


def filled_in(arguments: list[str], params: Mapping[str, Any]) -> list[str]:
    return [_PLACEHOLDER.sub(lambda found: str(params[found[1]]), each) for each in arguments]


class Project(Section):
    """A folder that travels to the workers, and is the trainer's working directory there."""

    prefix: ClassVar[str] = "project"

    root: FilePath = Field(description="The folder. It must hold the model file or the script.")
    include: Texts = Field(
        default_factory=list, description="Patterns of files that travel though they are left out."
    )
    exclude: Texts = Field(default_factory=list, description="Patterns of files that stay behind.")
    python_path: Texts | None = Field(
        default=None, description="Folders to import from. By default the root, and src."
    )

    def _conflicts(self) -> Iterator[Problem]:
        for key, other in (("include", "exclude"), ("exclude", "include")):
            for pattern in getattr(self, key):
                if pattern.startswith("!"):
                    advice = f"leave out the !, and list it in project.{other}"
                    yield bad_value(f"project.{key}", pattern, advice)
                elif re.search(r"\\\w|\w\\(\*|$)", pattern) or ".." in pattern.split("/"):
                    advice = "it must be a path inside the project, with forward slashes"
                    yield bad_value(f"project.{key}", pattern, advice)
        for folder in self.python_path or ():
            if (path := PureWindowsPath(folder)).anchor or ".." in path.parts or "\\" in folder:
                advice = "it must list folders inside the project, such as src or lib/python"
                yield bad_value("project.python_path", folder, advice)


def place_in_bundle(code_file: str, project: Project | None) -> PurePosixPath:
    """From the paths alone, which are the client's, with forward slashes even on Windows."""
    path = PurePosixPath(code_file)
    root = PurePosixPath(project.root) if project else path.parent
    if root not in path.parents or ".." in path.relative_to(root).parts:
        sentence = f"project.root is {root}, which does not hold {path}; choose a folder that does"
        raise refuse([("project.root", sentence)])
    return path.relative_to(root)
