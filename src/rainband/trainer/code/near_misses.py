"""Finds a model file's functions that seem meant for us, under names that we never call."""

import ast
import inspect
import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

from rainband.errors import ModelError
from rainband.spec.messages import fold
from rainband.trainer.code.model_file import ModelFile

_VERB = "(build|make|get|create|configure|setup|init|load)?"
_MISSPELT = 0.9
"""In similarity to `compute_loss`, `compute_losses` is above it and `compute_logits` below."""


@dataclass(frozen=True, slots=True)
class _Role:
    name: str
    arguments: tuple[str, ...]
    guessed: str
    """Names that can hardly mean anything else. Like the next, a pattern for folded names."""
    similar: str


_ROLES = (
    _Role(
        "eval_data",
        (),
        "(val|valid|validation|evaluation)data|(eval|val|valid|validation)dataset",
        f"{_VERB}(eval|val|valid|validation|test|dev)(data|dataset|set|loader|dataloader)",
    ),
    _Role("collate", ("samples",), "collatefn", "(data)?collator|collate(batch|samples)"),
    _Role(
        "compute_loss",
        ("model", "batch"),
        "trainingstep",
        f"({_VERB}|calc|calculate)(loss(fn|func|function)?|criterion)|train(ing)?step",
    ),
    _Role(
        "compute_metrics",
        ("model", "batch"),
        "validationstep",
        f"({_VERB}|calc|calculate|eval)metrics?(fn)?|(eval|val)step",
    ),
    _Role(
        "build_optimizer",
        ("model",),
        "configureoptimi[sz]ers?|buildoptim(i[sz]ers)?",
        f"{_VERB}optim(i[sz]ers?)?",
    ),
    _Role(
        "build_scheduler",
        ("optimizer",),
        "buildlrschedulers?|configureschedulers?",
        f"{_VERB}(lr)?schedul(e|ers?)",
    ),
    _Role("build_hooks", (), "buildcallbacks", f"{_VERB}(hooks|callbacks)"),
    _Role("train_loop", ("run",), "trainingloop", "(own|custom)loop"),
    _Role(
        "build_sampler",
        ("dataset", "epoch"),
        "build(train|batch)sampler",
        f"{_VERB}(train|batch)?sampler",
    ),
)
_OURS = {"build_model", "train_data", "build_trainer", *(role.name for role in _ROLES)}
_ALSO_OURS = {"predict", "score", "export"}
"""A file may have these for purposes of its own, so nothing is made of names like them."""


@dataclass(frozen=True, slots=True)
class NearMiss:
    name: str
    usage: str
    """Of the function that we would call."""
    is_sure: bool
    """Nothing else can be meant: it is written in this file, for us, and nothing refers to it."""


def near_misses(file: ModelFile) -> list[NearMiss]:
    """Those that the run would not reach through the file's other code either."""
    names = file.names
    roles = [role for role in _ROLES if role.name not in names]
    found = [
        (name, role)
        for name, value in names.items()
        if callable(value) and not inspect.isclass(value) and not name.startswith("_")
        for role in roles
        if name not in _OURS and (_is_guess(name, role) or re.fullmatch(role.similar, fold(name)))
    ]
    if not found:
        return []
    body = _parsed(file)
    reached, unused = _reached(body), _unused(body)
    return [
        NearMiss(
            name,
            f"{role.name}({', '.join(role.arguments)})",
            name in unused
            and _is_guess(name, role)
            and _takes(names[name], role)
            and not _is_used_next_door(file, name),
        )
        for name, role in found
        if name not in reached
    ]


def unless_helper(file: ModelFile, name: str, *positional: str) -> Callable[..., Any] | None:
    """As `file.optional`, for a name that the first release left free for a file's own use."""
    try:
        function = file.optional(name, *positional)
    except ModelError:
        if is_unused(file, name):
            raise
        return None
    if function is None or file.is_script or name in file.supplied:
        return function
    arguments = inspect.signature(function).parameters.keys() - {"params"}
    return function if arguments == set(positional) or is_unused(file, name) else None


def is_unused(file: ModelFile, name: str) -> bool:
    """The file defines it, and none of the user's code refers to it."""
    return name in _unused(_parsed(file)) and not _is_used_next_door(file, name)


def _parsed(file: ModelFile) -> list[ast.stmt]:
    with warnings.catch_warnings(action="ignore"):  # the import has given them
        return ast.parse(file.path.read_bytes()).body


def _is_guess(name: str, role: _Role) -> bool:
    similarity = SequenceMatcher(None, fold(name), fold(role.name)).ratio()
    return similarity >= _MISSPELT or bool(re.fullmatch(role.guessed, fold(name)))


def _takes(function: object, role: _Role) -> bool:
    assert callable(function)
    try:
        signature = inspect.signature(function)
        extras = signature.parameters.keys() & {"params", "total_steps"}
        signature.bind(*role.arguments, **dict.fromkeys(extras))
    except (TypeError, ValueError):
        return False
    return True


def _unused(body: list[ast.stmt]) -> set[str]:
    """Defined here, and named nowhere else: not even to a decorator, or in a string."""
    defined: set[str] = set()
    used: set[object] = set()
    for statement in body:
        own = set()
        if isinstance(statement, ast.Assign):
            own = {target.id for target in statement.targets if isinstance(target, ast.Name)}
        elif isinstance(statement, ast.FunctionDef) and not statement.decorator_list:
            own = {statement.name}
        if "__all__" not in own:
            texts = {node.value for node in ast.walk(statement) if isinstance(node, ast.Constant)}
            used |= (_read_by([statement]) | texts) - own
        defined |= own
    return defined - used


def _read_by(statements: Iterable[ast.stmt]) -> set[str]:
    nodes = (node for statement in statements for node in ast.walk(statement))
    return {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}


def _reached(body: list[ast.stmt]) -> set[str]:
    """From our functions and from what runs on import, which a script's main block does not."""
    functions = {each.name: each for each in body if isinstance(each, ast.FunctionDef)}
    on_import = [
        each
        for each in body
        if not isinstance(each, ast.FunctionDef)
        and not (isinstance(each, ast.If) and "__main__" in ast.unparse(each.test))
    ]
    reached: set[str] = set()
    new = {*_OURS, *_ALSO_OURS, *_read_by(on_import)}
    while new:
        reached |= new
        new = _read_by(functions[name] for name in new & functions.keys()) - reached
    return reached


def _is_used_next_door(file: ModelFile, name: str) -> bool:
    stem = re.escape(file.path.stem)
    imports = re.compile(rf"^\s*(from {stem} import|import .*\b{stem})\b".encode(), re.MULTILINE)
    texts = (path.read_bytes() for path in file.path.parent.rglob("*.py") if path != file.path)
    return any(name.encode() in text and imports.search(text) for text in texts)
