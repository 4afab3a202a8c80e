"""Reads a run's `requires` from a `requirements.txt` or a `pyproject.toml`."""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from rainband.errors import SpecError
from rainband.spec import messages
from rainband.spec.code import names_a_file
from rainband.spec.documents import read_text
from rainband.spec.run import RunSpec

_IN_A_PROJECT = ("requirements.txt", "pyproject.toml")
_THE_WORKERS_OWN = re.compile(
    r"torch|triton|pytorch-triton.*|nvidia-(.*-cu\d+|(cu|nccl|nv[jts]).*)|cuda-.*|rainband"
)
"""Such a file pins what its author's machine has, and each worker's PyTorch is to stay."""
_BUILT_FOR_ONE_TORCH = ("torchvision", "torchaudio")
_OPTION = re.compile(r"(-[a-z]|--[a-z-]+)[\s=]*(.*)")
_VARIABLES = {
    **dict.fromkeys(("-i", "--index-url"), "UV_INDEX_URL"),
    **dict.fromkeys(("-f", "--find-links"), "UV_FIND_LINKS"),
    "--extra-index-url": "UV_EXTRA_INDEX_URL",
}


def listed_requirements(spec: RunSpec, folder: Path) -> dict[str, object]:
    """Overrides that put each file's requirements in its place. A name starts at `folder`."""
    given = spec.requires
    if given is None and spec.project:
        usual = (Path(spec.project.root, name) for name in _IN_A_PROJECT)
        given = [str(path) for path in usual if path.is_file()][:1]
    for text in given or ():
        _check_has_no_login("a URL in requires", text)
    if not any(map(names_a_file, given or ())):
        return {}
    reader = _Reader()
    for text in given or ():
        if names_a_file(text):
            reader.read(folder / Path(text).expanduser())
        else:
            reader.requires.append(text)
    taken = {*(spec.env or ()), *(spec.secrets or ())}
    variables = {f"env.{name}": value for name, value in reader.variables() if name not in taken}
    return variables | ({"requires": reader.requires} if reader.requires or spec.requires else {})


class _Reader:
    def __init__(self) -> None:
        self.requires: list[str] = []
        self._indexes: dict[str, list[str]] = {}
        self._seen: set[Path] = set()

    def variables(self) -> Iterator[tuple[str, str]]:
        """Those by which uv looks where the files say."""
        for name, urls in self._indexes.items():
            yield name, ("," if name == "UV_FIND_LINKS" else " ").join(urls)

    def read(self, path: Path) -> None:
        if path.resolve() in self._seen:
            return
        self._seen.add(path.resolve())
        with messages.located(path):
            lines = (_dependencies if path.suffix.lower() == ".toml" else _lines)(read_text(path))
        for line in lines:
            option, value = found.groups() if (found := _OPTION.fullmatch(line)) else ("", line)
            if option in ("-r", "--requirement"):
                self.read(path.parent / value)
            else:
                with messages.located(path):
                    self._take(option, value)

    def _take(self, option: str, value: str) -> None:
        _check_has_no_login("a URL in it", value)
        if option in _VARIABLES and "://" not in value and not Path(value).is_absolute():
            raise SpecError(
                f"{option} {value} is a path on this machine; give a URL, or a whole path that "
                "the workers have"
            )
        if option in _VARIABLES:
            self._indexes.setdefault(_VARIABLES[option], []).append(value)
        elif option in ("", "-e", "--editable") and not re.fullmatch(r"\./?(\[.*\])?", value):
            self._add(value)

    def _add(self, text: str) -> None:
        if egg := re.fullmatch(r"(\S+://\S+)#egg=([\w.-]+)", text):
            text = f"{egg[2]} @ {egg[1]}"
        try:
            requirement = Requirement(text)
        except InvalidRequirement:
            raise SpecError(
                f"{messages.show(text)} is not a requirement, such as peft>=0.10 or NAME @ URL; "
                "mend it, or list the run's packages in requires"
            ) from None
        name = canonicalize_name(requirement.name)
        if name in _BUILT_FOR_ONE_TORCH:
            self.requires.append(name)
        elif requirement.extras or not _THE_WORKERS_OWN.fullmatch(name):
            self.requires.append(text)


def _lines(text: str) -> list[str]:
    lines = (re.sub(r"(^|\s)#.*", "", line) for line in text.splitlines())
    joined = re.sub(r"\\[ \t]*(\n|$)", " ", "\n".join(lines)).splitlines()
    return [bare for line in joined if (bare := re.sub(r"\s--hash[= ]\S+", "", line).strip())]


def _dependencies(text: str) -> list[str]:
    try:
        return list(map(str, tomllib.loads(text).get("project", {}).get("dependencies", ())))
    except tomllib.TOMLDecodeError as error:
        raise SpecError(f"it is not TOML: {error}") from None


def _check_has_no_login(what: str, text: str) -> None:
    """Over HTTP, a name that stands alone is a token."""
    for scheme, login in re.findall(r"(\w+)://([^\s/]+)@", text):
        name, _, password = login.partition(":")
        secret = password or (name if scheme.startswith("http") else "")
        if secret and not secret.startswith("${"):
            raise SpecError(
                f"{what} has a password or a token, which would show in the spec; in a "
                "requirement, write ${NAME} and give --secret NAME, and for an index give "
                "--secret UV_EXTRA_INDEX_URL"
            )
