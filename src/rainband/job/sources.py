"""Finds the source files that must travel with a model file, without running any of them."""

import ast
import os
import warnings
from collections.abc import Callable, Iterator
from itertools import takewhile
from pathlib import Path, PurePath

_INSTALLED = {"node_modules", "site-packages"}
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


def find_sources(model: Path, is_private: Callable[[Path], bool] = lambda _: False) -> list[Path]:
    """The model file, the .py files beside it, and those of each local folder that they import.

    A private file is among them only if the model file's imports lead to that very file.
    """
    root, imported = model.parent, _imported_files(model)

    def travelling(files: list[Path]) -> list[Path]:
        return [file for file in files if file in imported or not is_private(file)]

    found = {model, *travelling(_python_files(root))}
    unread = list(found)
    seen: set[str] = set()
    while unread:
        for name in {module[0] for module in _imports(unread.pop(), root)} - seen:
            seen.add(name)
            folder = root / name
            # As in Python, `data.py` hides a plain folder called `data`, but not a package.
            if root / f"{name}.py" in found and not (folder / "__init__.py").exists():
                continue
            files = travelling(list(_folder_sources(folder, set())))
            found.update(files)
            unread.extend(files)
    return sorted(found)


def parse(path: PurePath, source: bytes) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the worker that compiles the file will show them
        return ast.parse(source, str(path))


def is_environment(folder: Path) -> bool:
    return folder.name in _INSTALLED or any(
        os.path.exists(folder / mark)  # noqa: PTH110 (pathlib's raises where it may not look)
        for mark in _ENVIRONMENT_MARKS
    )


def _imported_files(model: Path) -> set[Path]:
    """The model file, the local files that it imports by name, those that they do, and so on."""
    root, found, unread = model.parent, {model}, [model]
    while unread:
        for module in _imports(unread.pop(), root):
            for depth, name in enumerate(module):
                folder = root.joinpath(*module[:depth])
                files = {folder / f"{name}.py", folder / name / "__init__.py"} - found
                unread += (new := list(filter(os.path.isfile, files)))
                found.update(new)
    return found


def _imports(path: Path, root: Path) -> set[tuple[str, ...]]:
    """The parts of each name that the file imports, counted from `root`."""
    try:
        tree = parse(path, path.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return set()  # a broken neighbour matters only if it is imported, and then it says so
    names: list[str] = []
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                names += [alias.name for alias in node.names]
            case ast.ImportFrom():
                start = "." * node.level + (f"{node.module}." if node.module else "")
                names += [start + alias.name for alias in node.names]
            case ast.Call(
                func=ast.Attribute(attr="import_module") | ast.Name(id="import_module"),
                args=[
                    ast.Constant(value=str(name)) | ast.JoinedStr([ast.Constant(str(name)), *_]),
                    *_,
                ],
            ):
                names.append(name)
    place, modules = path.relative_to(root).parts, set[tuple[str, ...]]()
    for name in names:
        if (level := len(name) - len(name.lstrip("."))) <= len(place):
            package = place[:-level] if level else ()
            modules.add((*package, *takewhile(str.isidentifier, name[level:].split("."))))
    return modules - {()}


def _python_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*.py") if path.name[0] != "." and path.is_file()]


def _folder_sources(folder: Path, ancestors: set[Path]) -> Iterator[Path]:
    if folder.name.startswith(".") or folder.name == "__pycache__" or is_environment(folder):
        return
    try:
        with os.scandir(folder) as entries:
            children = [Path(entry) for entry in entries if entry.is_dir()]
    except OSError:
        return  # most imports name an installed package, and no folder here
    real = folder.resolve()
    if real in ancestors:
        return  # a link that leads back up
    yield from _python_files(folder)
    for child in children:
        yield from _folder_sources(child, ancestors | {real})
