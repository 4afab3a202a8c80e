"""Reads from a script or a model file whether its loop steps an optimizer of its own."""

import ast
import re

_NAME = re.compile(r"opt(_\w+)?|optim(i[sz]er\w*)?|\w+_opt(imi[sz]er)?", re.IGNORECASE)
_CLASS = re.compile(r"SGD|RMSprop|(N|R|Sparse)?Adam(W|ax)?|Ada(grad|delta|factor)|Muon")
_SETTINGS = re.compile(r"\b(args|cfg|config|flags|hparams|opts?)\b", re.IGNORECASE)
"""Where `args.optimizer` is a setting. On anything else, such a member may be the run's."""
_USES_THE_RUNS = ("optimizer", "batches")
"""The members of `run` through which the spec's optimizer gets stepped."""


def kept_optimizer(tree: ast.Module) -> str:
    """The name that it is kept under, or "" if there is none or reading cannot tell."""
    kept: dict[str, ast.expr] = {}
    assigned: dict[str, ast.expr] = {}
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=owner, attr=member) if member in _USES_THE_RUNS:
                if not _SETTINGS.search(ast.unparse(owner)):
                    return ""
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                assigned[name] = value
            case ast.Call(func=ast.Attribute(attr="keep")):
                kept |= _named(node)
            case ast.Call(func=ast.Attribute(attr="prepare") | ast.Name(id="prepare")):
                kept |= _named(_named(node).get("keep"))
    for name, value in kept.items():
        origin = assigned.get(value.id, value) if isinstance(value, ast.Name) else value
        if _NAME.fullmatch(name) or _builds_one(origin):
            return name
    return ""


def _named(node: ast.expr | None) -> dict[str, ast.expr]:
    """A call's keywords, or a dict's items."""
    match node:
        case ast.Call(keywords=keywords):
            return {each.arg: each.value for each in keywords if each.arg}
        case ast.Dict(keys=keys, values=values):
            items = zip(keys, values, strict=True)
            return {str(key.value): value for key, value in items if isinstance(key, ast.Constant)}
    return {}


def _builds_one(node: ast.expr) -> bool:
    match node:
        case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)):
            return bool(_CLASS.fullmatch(name))
    return False
