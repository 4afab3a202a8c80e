"""Lets commands share a group of flags, which Typer by itself cannot."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def with_groups(command: Callable[..., T]) -> Callable[..., T]:
    """A parameter whose type is a dataclass stands for that class's fields, each a flag."""
    signature = inspect.signature(command)
    groups: dict[str, Any] = {}
    flags: list[inspect.Parameter] = []
    for name, parameter in signature.parameters.items():
        if dataclasses.is_dataclass(group := parameter.annotation) and isinstance(group, type):
            groups[name] = group
            flags += inspect.signature(group).parameters.values()
        else:
            flags.append(parameter)

    @functools.wraps(command)
    def call(**given: Any) -> T:
        for name, group in groups.items():
            given[name] = group(**{f.name: given.pop(f.name) for f in dataclasses.fields(group)})
        return command(**given)

    keywords = [flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags]
    call.__signature__ = signature.replace(parameters=keywords)  # type: ignore[attr-defined]
    call.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return call
