"""What reading a model file or a script can tell, before any process is started for it."""

import ast
from collections.abc import Iterable, Iterator
from pathlib import Path

from rainband.errors import SpecError
from rainband.job import sources
from rainband.spec import RunSpec

_REQUIRED = {"build_model": "an nn.Module", "train_data": "a dataset"}
_DYNAMIC = {"globals", "exec", "vars", "locals", "setattr"}


def check_script(path: Path, travelling: Iterable[Path]) -> None:
    """Any file that travels may make the call for it, under any name."""
    bound = set(_names_bound(_parse(path)))
    files = (file for file in (path, *travelling) if file == path or file.suffix == ".py")
    if any(b"prepare" in file.read_bytes() for file in files):
        return
    if bound & {"build_model", "build_trainer"}:
        raise SpecError(f"{path} is a model file, and not a script; leave out --script")
    raise SpecError(
        f"{path} never calls rainband.prepare, so each worker would train alone; "
        "add run = rainband.prepare(model, train_data, ...), and loop over run.steps()"
    )


def check_model_file(path: Path, spec: RunSpec) -> None:
    tree = _parse(path)
    bound = set(_names_bound(tree))
    if not (bound >= _REQUIRED.keys() or "build_trainer" in bound) and _calls_prepare(tree):
        raise SpecError(f"{path} calls rainband.prepare, so it is a script; add --script")
    missing = [
        f"{name}(), which returns {returns}"
        for name, returns in _REQUIRED.items()
        if not bound & {name, "build_trainer", "*"}
    ]
    if missing:
        raise SpecError(f"{path} must define {', and '.join(missing)}")
    surely = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    surely |= {
        alias.asname or alias.name
        for node in tree.body
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }
    spec.solver.check_overrides("build_optimizer" in surely, "build_scheduler" in surely)


def _parse(path: Path) -> ast.Module:
    try:
        return sources.parse(path)
    except SyntaxError as error:
        line = f", line {error.lineno}" if error.lineno else ""
        code = f"\n    {error.text.strip()[:200]}" if error.text else ""
        raise SpecError(f"{path}{line}: {error.msg}{code}") from None
    except (ValueError, RecursionError) as error:
        raise SpecError(f"{path} is not a Python file: {error}") from None


def _calls_prepare(tree: ast.Module) -> bool:
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name(id="rainband" | "rb"), attr="prepare"):
                return True
            case ast.ImportFrom(module="rainband") if any(a.name == "prepare" for a in node.names):
                return True
    return False


def _names_bound(tree: ast.Module) -> Iterator[str]:
    """Every name that the module might bind, with "*" where reading it cannot tell."""
    for node in ast.walk(tree):
        match node:
            case ast.Global():
                yield from node.names
            case ast.Call(func=ast.Name(id=name)) if name in _DYNAMIC:
                yield "*"
    unread: list[ast.AST] = [tree]
    while unread:
        match node := unread.pop():
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                yield "*" if node.name == "__getattr__" else node.name
            case ast.alias():
                yield node.asname or node.name
            case ast.Name(ctx=ast.Store()):
                yield node.id
            case _:
                unread.extend(ast.iter_child_nodes(node))
