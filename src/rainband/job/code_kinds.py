"""Tells a script for torchrun from one that calls `rainband.prepare`, by reading it."""

import ast
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from rainband.job import sources

_LIGHTNING = {"lightning", "pytorch_lightning"}


def with_imports(tree: ast.Module, travelling: Iterable[Path]) -> list[ast.Module]:
    """The code, and those of the files that its imports may lead to, going by their names."""
    unread = {file for file in travelling if file.suffix == ".py"}
    trees = [tree]
    for each in trees:
        names = set(_imported(each))
        found = {f for f in unread if (f.parent.name if f.stem == "__init__" else f.stem) in names}
        unread -= found
        for file in sorted(found):
            with suppress(OSError, SyntaxError, ValueError, RecursionError):  # its worker will say
                trees.append(sources.parse(file, file.read_bytes()))
    return trees


def calls_prepare(tree: ast.Module) -> bool:
    aliases = (node for node in ast.walk(tree) if isinstance(node, ast.alias))
    ours = {"rainband", "rb", *(each.asname for each in aliases if each.name == "rainband")}
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name(id=name), attr="prepare") if name in ours:
                return True
            case ast.ImportFrom(module="rainband") if any(a.name == "prepare" for a in node.names):
                return True
    return False


def sign_of_torchrun(trees: Iterable[ast.Module]) -> str:
    """What shows that the code trains on a process group, as a predicate. Or else ""."""
    for tree in trees:
        imported, called = set(_imported(tree)), set(_called(tree))
        has_trainer = any(name.endswith("Trainer") for name in called)
        if "init_process_group" in called:
            return "calls init_process_group"
        if "accelerate" in imported and "Accelerator" in called:
            return "uses Accelerate"
        if imported & _LIGHTNING and (
            (has_trainer and "fit" in called) or "LightningCLI" in called
        ):
            return "calls Lightning's fit()"
        if imported & {"transformers", "trl"} and has_trainer and "train" in called:
            return "calls Trainer.train()"
    return ""


def _imported(tree: ast.Module) -> Iterator[str]:
    """Each part of each dotted name."""
    for node in ast.walk(tree):
        match node:
            case ast.alias(name=name) | ast.ImportFrom(module=str(name)):
                yield from name.split(".")


def _called(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
                yield name
