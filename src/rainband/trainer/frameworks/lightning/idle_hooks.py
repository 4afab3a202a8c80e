"""Reads a hook that the run will not call, for signs that the training depends on it."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator

from torch import nn

PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")
_CHANGING = {
    *("freeze", "unfreeze", "train", "eval", "step", "apply", "load_state_dict"),
    *("update_parameters", "add_param_group", "reset_parameters", "backward", "clip_gradients"),
}
_OF_TRAINING = {"data", "grad", "requires_grad", "param_groups", "lr", "should_stop"}
_COLLECTING = {"append", "extend"}


def change_by(kind: type, hook: str, in_use: Iterable[str]) -> str | None:
    """How it changes the weights, the optimizer, or what the methods `in_use` read."""
    nodes = list(_nodes(kind, in_use))
    # A running total, or a list of outputs, is there for the hook to report and clear.
    read = set(map(_member, nodes)) - _written(nodes) - {None}
    for node in _nodes(kind, [hook]):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            name = node.func.attr
            if name in _CHANGING or (name.endswith("_") and not name.endswith("__")):
                return f"calls {ast.unparse(node.func)}"
        elif _is_stored(node):
            words = set(re.findall(r"\w+", ast.unparse(node)))
            if _member(node) in read or words & _OF_TRAINING:
                return f"sets {ast.unparse(node)}"
    return None


def only_reports_metrics(model: nn.Module, hook: str) -> bool:
    """It changes nothing, and reads nothing that one worker's `validation_step` has gathered."""
    kind = type(model)
    nodes = list(_nodes(kind, [hook]))
    if any(_is_stored(node) and _member(node) for node in nodes) or change_by(kind, hook, []):
        return False
    gathered = _written(_nodes(kind, ["training_step", "validation_step"]))
    return gathered.isdisjoint(map(_member, nodes)) and "trainer" not in map(_member, nodes)


def only_appended_to(kind: type, methods: Iterable[str]) -> set[str]:
    members = [node for node in _nodes(kind, methods) if isinstance(node, ast.Attribute)]
    appended = {id(node.value) for node in members if node.attr in _COLLECTING}
    own = [node for node in members if _is_self(node.value)]
    read = {node.attr for node in own if id(node) not in appended}
    return {node.attr for node in own} - read


def _written(nodes: Iterable[ast.AST]) -> set[str]:
    written = (n for n in nodes if _is_stored(n) or getattr(n, "attr", None) in _COLLECTING)
    return {name for name in map(_member, written) if name}


def _nodes(kind: type, methods: Iterable[str]) -> Iterator[ast.AST]:
    """Of these methods, and of the user's others that they reach."""
    names = list(methods)
    for name in names:
        method = inspect.getattr_static(kind, name, None)
        method = getattr(method, "fget", method)
        package = getattr(method, "__module__", None) or "torch"
        if not inspect.isfunction(method) or package.partition(".")[0] in ("torch", *PACKAGES):
            continue
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(method)))
        except (OSError, SyntaxError):
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and _is_self(node.value) and node.attr not in names:
                names.append(node.attr)
            yield node


def _is_stored(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store)


def _member(node: ast.AST) -> str | None:
    """The `name` of `self.name.more[0]`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        if isinstance(node, ast.Attribute) and _is_self(node.value):
            return node.attr
        node = node.value
    return None


def _is_self(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and node.id == "self"
