"""Where a run's code finds its files and imports, and what to say when one is not there."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from rainband.spec import RunSpec
from rainband.spec.code import place_in_bundle
from rainband.text import encodable

_WHY_LEFT_OUT = "A project leaves out hidden files, secrets and what git ignores"
_EXPECTS_TORCHRUN = (
    "This code expects torchrun's variables. Take that part out, or else make it a plain script "
    "for torchrun, and run that with --torchrun."
)
_NO_SHARED_DISK = (
    "Did another rank write it? Ranks share no disk, and get each other's files only when they "
    "start again: broadcast what it holds."
)


def enter(folder: Path, spec: RunSpec) -> Path:
    """Gives the model file or script in `folder`. A project's code then works and imports there,
    and a torchrun script always works there."""
    folder = folder.absolute()
    if spec.project or spec.torchrun:
        os.chdir(folder)
        os.environ["PWD"] = str(folder)
    if project := spec.project:
        names = [".", "src"] if project.python_path is None else project.python_path
        sys.path[:0] = [str(folder / name) for name in names if (folder / name).exists()]
    return folder / place_in_bundle(spec.code_file, spec.project)


def hint(error: BaseException, folder: Path, spec: RunSpec) -> str:
    """What to do, if the error is about a package, a file or a rank that is not there. Or ""."""
    for link in causes(error):
        if _lacks_torchrun(link) and not spec.torchrun:
            return _EXPECTS_TORCHRUN
        if isinstance(link, ModuleNotFoundError) and link.name:
            return encodable(_about_module(link.name, folder, spec))
        if isinstance(link, FileNotFoundError):
            about = encodable(_about_file(link, folder, spec))
            is_of_ranks = about and spec.torchrun and spec.workers > 1
            return f"{about} {_NO_SHARED_DISK}" if is_of_ranks else about
    return ""


def causes(error: BaseException) -> Iterator[BaseException]:
    """With its stated causes. An error that was merely being handled may have been expected."""
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = link.__cause__


def _lacks_torchrun(error: BaseException) -> bool:
    """As `init_process_group` fails with no rendezvous of its own, or the line before it."""
    if isinstance(error, KeyError):
        return str(error) in ("'RANK'", "'LOCAL_RANK'", "'WORLD_SIZE'")
    return isinstance(error, ValueError) and "using env:// rendezvous" in str(error)


def _about_module(name: str, folder: Path, spec: RunSpec) -> str:
    top = name.partition(".")[0]
    own_code = (
        f"{_WHY_LEFT_OUT}: list it in project.include"
        if spec.project
        else "Add --project DIR to send the whole folder; --dry-run shows what travels"
    )
    if package := sys.modules.get(top):
        homes = map(Path, getattr(package, "__path__", ()))
        if any(home.is_relative_to(folder) for home in homes):
            return f"{name} did not travel with the rest of {top}. {own_code}."
        return f"This worker's {top} has no {name}. List the version that has it in requires."
    if found := sorted([*folder.rglob(f"{top}.py"), *folder.rglob(f"{top}/")]):
        home = min(found, key=lambda path: len(path.parts)).parent.relative_to(folder)
        if not spec.project:
            return f"{top} did travel, in the folder {home}; import it from there."
        return f"{top} is in the project's folder {home}; list that in project.python_path."
    return (
        f"{top} did not travel, and this worker does not have it. If it is a package, list it in "
        f"requires. Is it your own code? {own_code}."
    )


def _about_file(error: FileNotFoundError, folder: Path, spec: RunSpec) -> str:
    if not isinstance(error.filename, str | bytes | os.PathLike):
        # Some libraries name the file only in their message.
        words = str(error).replace(f"{folder}{os.sep}", "").split()
        if any(word.lstrip("'\"(").startswith(os.sep) for word in words):
            return ""
        name, names = "That file", [word.lstrip("'\"(").rstrip("'\").,:") for word in words]
    else:
        path = Path(os.fsdecode(error.filename))
        if path.is_absolute() and not path.is_relative_to(folder):
            return ""
        name = os.path.relpath(folder / path, folder)
        names = [name]
    if travelled := next((each for each in names if _is_beside_code(each, folder, spec)), None):
        way_out = "" if spec.project else ", or add --project DIR to work in that folder"
        return (
            f"{travelled} did travel, but the trainer's working directory is not the folder of "
            f"{Path(spec.code_file).name}. Open it from Path(__file__).parent{way_out}."
        )
    shared = "give a full path that every worker can open"
    if not spec.project:
        return (
            f"{name} did not travel: only Python files do, unless you add --project DIR. "
            f"For large data, {shared}."
        )
    if os.pardir in Path(name).parts:
        return f"{name} is outside the project, so it did not travel. Move it in, or {shared}."
    return (
        f"{name} did not travel. {_WHY_LEFT_OUT}: list it in project.include, or {shared}. "
        "--dry-run shows what travels."
    )


def _is_beside_code(name: str, folder: Path, spec: RunSpec) -> bool:
    home = (folder / place_in_bundle(spec.code_file, spec.project)).parent
    path = Path(os.path.normpath(home / name))
    return path.is_relative_to(folder) and not home.is_relative_to(path) and os.path.lexists(path)
