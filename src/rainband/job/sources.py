"""Finds the source files that must travel with a model file, without running any of them."""

import ast
import os
import warnings
from collections.abc import Iterator
from pathlib import Path, PurePath

_INSTALLED = {"node_modules", "site-packages"}
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


def find_sources(model: Path) -> list[Path]:
    """The model file, the .py files beside it, and those of each local folder that they import."""
    root = model.parent
    found = {model, *_python_files(root)}
    unread = list(found)
    seen: set[str] = set()
    while unread:
        for name in _imported_names(unread.pop(), root) - seen:
            seen.add(name)
            folder = root / name
            # As in Python, `data.py` hides a plain folder called `data`, but not a package.
            if root / f"{name}.py" in found and not (folder / "__init__.py").exists():
                continue
            files = list(_folder_sources(folder, set()))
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


def _imported_names(path: Path, root: Path) -> set[str]:
    """The first component of each name that the file imports from outside its own package."""
    try:
        tree = parse(path, path.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return set()  # a broken neighbour matters only if it is imported, and then it says so
    depth = len(path.relative_to(root).parts)
    names: list[str] = []
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                names += [alias.name for alias in node.names]
            case ast.ImportFrom() if node.level in (0, depth):
                names += [node.module] if node.module else [alias.name for alias in node.names]
            case ast.Call(
                func=ast.Attribute(attr="import_module") | ast.Name(id="import_module"),
                args=[
                    ast.Constant(value=str(name)) | ast.JoinedStr([ast.Constant(str(name)), *_]),
                    *_,
                ],
            ):
                names.append(name)
    return {first for name in names if (first := name.partition(".")[0]).isidentifier()}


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
