"""What reading a model file or a script can tell, before any process is started for it."""

import ast
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rainband.errors import SpecError
from rainband.job import sources
from rainband.job.code_kinds import calls_prepare, sign_of_torchrun, with_imports
from rainband.job.own_optimizer import kept_optimizer
from rainband.spec import Downpour, RunSpec, Synchronous
from rainband.spec.messages import Problem, bad_value, refuse
from rainband.spec.solver import Solver, beside_own
from rainband.spec.unset import unset_keys

SCRIPT_STEPS_ITSELF = (
    "a script steps its own optimizer, so the servers cannot; use mode synchronous "
    "with optimizer_on workers, or mode diloco, elastic or averaging"
)
PREPARE_IS_NOT_FOR_TORCHRUN = (
    "calls rainband.prepare, with which each rank would train alone; use --script in place of "
    "--torchrun"
)

_REQUIRED = {"build_model": "an nn.Module", "train_data": "a dataset"}
_DYNAMIC = {"globals", "exec", "vars", "locals", "setattr"}


@dataclass(frozen=True)
class Overrides:
    """What the code surely decides in the solver's place. Its worker finds any other."""

    optimizer: bool = False
    scheduler: bool = False
    function: str = ""
    """The one that builds both, if they have none of their own."""
    kept: str = ""
    """The name under which the loop keeps an optimizer of its own."""

    @classmethod
    def of(cls, tree: ast.Module, is_script: bool = False) -> "Overrides":
        if is_script:
            return cls(kept=kept_optimizer(tree))
        surely, bound = _surely_functions(tree), set(_names_bound(tree))
        if "build_trainer" in surely:
            return cls(True, True, "build_trainer")
        has_only_a_loop = "train_loop" in surely and bound.isdisjoint(("build_optimizer", "*"))
        kept = kept_optimizer(tree) if has_only_a_loop else ""
        return cls("build_optimizer" in surely, "build_scheduler" in surely, kept=kept)

    def problems(self, solver: Mapping[str, Any]) -> list[Problem]:
        """With these keys of the solver, whether or not their values are valid."""
        given = {key: value for key, value in solver.items() if key in Solver.model_fields}
        try:
            unchecked = Solver.model_construct(**given)
            unchecked.check_overrides(self.optimizer, self.scheduler, self.function)
        except SpecError as error:
            return error.problems
        return [beside_own(key, self.kept) for key in unchecked.chosen_keys() if self.kept]


def check_script(path: Path, travelling: Collection[Path]) -> None:
    """Any file that travels may make the call for it, under any name."""
    bound = set(_names_bound(tree := parse_file(path)))
    trees = with_imports(tree, travelling)
    _check_not_for_torchrun(path, trees, "use --torchrun in place of --script")
    files = (file for file in (path, *travelling) if file == path or file.suffix == ".py")
    if any(b"prepare" in file.read_bytes() for file in files):
        return
    if bound & {"build_model", "build_trainer"}:
        raise SpecError(f"{path} is a model file, and not a script; leave out --script")
    raise SpecError(
        f"{path} never calls rainband.prepare, so each worker would train alone; "
        "add run = rainband.prepare(model, train_data, ...), and loop over run.steps()"
    )


def check_torchrun_script(path: Path, travelling: Collection[Path]) -> None:
    """Any script may be one, unless it shows that it is of another kind and nothing else."""
    tree = parse_file(path)
    if sign_of_torchrun(with_imports(tree, travelling)):
        return
    if calls_prepare(tree):
        raise SpecError(f"{path} {PREPARE_IS_NOT_FOR_TORCHRUN}")
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    if (_surely_functions(tree) - used) & {"build_model", "build_trainer"}:
        raise SpecError(f"{path} is a model file, and not a script; leave out --torchrun")


def check_model_file(path: Path, spec: RunSpec) -> None:
    tree = parse_file(path)
    bound = set(_names_bound(tree))
    if not (bound >= _REQUIRED.keys() or "build_trainer" in bound):
        if calls_prepare(tree):
            raise SpecError(f"{path} calls rainband.prepare, so it is a script; add --script")
        if not any(isinstance(node, ast.alias) and node.name == "*" for node in ast.walk(tree)):
            trees = with_imports(tree, sources.find_sources(path))
            _check_not_for_torchrun(path, trees, "add --torchrun")
    missing = [
        f"{name}(), which returns {returns}"
        for name, returns in _REQUIRED.items()
        if not bound & {name, "build_trainer", "*"}
    ]
    if missing:
        raise SpecError(f"{path} must define {', and '.join(missing)}")
    if problems := Overrides.of(tree).problems(dict(spec.solver)):
        raise refuse(problems)


def mode_problems(spec: RunSpec) -> list[Problem]:
    """With a mode that the spec names, which a script cannot change."""
    if not spec.script or "mode.type" in unset_keys(spec):
        return []
    match spec.mode:
        case Downpour():
            return [bad_value("mode.type", "downpour", SCRIPT_STEPS_ITSELF)]
        case Synchronous(sync_freq=0):
            return [bad_value("mode.sync_freq", 0, SCRIPT_STEPS_ITSELF)]
        case Synchronous(optimizer_on="servers"):
            return [bad_value("mode.optimizer_on", "servers", SCRIPT_STEPS_ITSELF)]
    return []


def parse_file(path: Path) -> ast.Module:
    """Raises SpecError if it is not Python."""
    try:
        return sources.parse(path, path.read_bytes())
    except SyntaxError as error:
        line = f", line {error.lineno}" if error.lineno else ""
        code = f"\n    {error.text.strip()[:200]}" if error.text else ""
        raise SpecError(f"{path}{line}: {error.msg}{code}") from None
    except (ValueError, RecursionError) as error:
        raise SpecError(f"{path} is not a Python file: {error}") from None


def _check_not_for_torchrun(path: Path, trees: list[ast.Module], way_out: str) -> None:
    if (sign := sign_of_torchrun(trees)) and not any(map(calls_prepare, trees)):
        raise SpecError(f"{path} {sign}, so it is a script for torchrun; {way_out}")


def _surely_functions(tree: ast.Module) -> set[str]:
    """Those that its top level defines or imports, and that nothing can unset afterwards."""
    names = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    imports = (node for node in tree.body if isinstance(node, ast.ImportFrom))
    names |= {alias.asname or alias.name for node in imports for alias in node.names}
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name, ctx=ast.Store() | ast.Del()) | ast.Constant(value=str(name)):
                names.discard(name)  # a constant may be a key of globals()
    return names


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
