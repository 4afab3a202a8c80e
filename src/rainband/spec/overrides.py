"""The shape of a spec before validation: short forms written out, and overrides laid on top."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from rainband.errors import SpecError
from rainband.spec import messages
from rainband.spec.modes import same_mode
from rainband.spec.params import MAX_DEPTH
from rainband.spec.section import Section, given_twice, respell

Tree = dict[Any, Any]
KeyPath = tuple[str, ...]

DEFAULTED = "defaulted"
"""In a spec that has every key written out, it lists those that nobody set."""


class Sections:
    """Knows a spec's top-level keys, and the keys of each of its sections."""

    def __init__(
        self,
        keys: Collection[str],
        sections: Mapping[str, Collection[str]],
        optional: Collection[str] = (),
    ) -> None:
        """An `optional` section is off when it is null; any other then has its defaults."""
        self._optional = optional
        self.sections = sections
        self._keys = [*keys, "deterministic"]

    def expand(self, data: Mapping[Any, object]) -> Tree:
        """A copy in the one proper spelling, so that equal keys can be found by comparing them."""
        tree = respell(data, self._keys, "")
        for name in self.sections:
            if name in tree and not (tree[name] is None and name in self._optional):
                tree[name] = self._section(name, tree[name])
        if tree.get("params", {}) is None:
            tree["params"] = {}
        if "deterministic" in tree:
            value, mode = tree.pop("deterministic"), tree.setdefault("mode", {})
            if isinstance(mode, dict):
                if "deterministic" in mode and not isinstance(data.get("mode"), Section):
                    raise given_twice("mode.deterministic", "deterministic", "mode.deterministic")
                mode["deterministic"] = value
        return tree

    def _section(self, name: str, value: object) -> object:
        if value is None:  # A heading whose keys are all commented out.
            return {}
        if isinstance(value, Section) and value.prefix == name:
            return value.model_dump()
        if isinstance(value, str) and "type" in self.sections[name]:
            return {"type": value}
        if isinstance(value, str | os.PathLike) and "root" in self.sections[name]:
            return {"root": value}
        return respell(value, self.sections[name], name) if isinstance(value, Mapping) else value

    def settings(self, overrides: Mapping[str, object]) -> dict[KeyPath, object]:
        """Overrides as single settings. A mapping given for a section sets just its own keys."""
        settings: dict[KeyPath, object] = {}
        for key, value in overrides.items():
            head, *rest = str(key).split(".")
            if len(rest) > MAX_DEPTH or not all(part.strip() for part in (head, *rest)):
                raise SpecError(f"{messages.show(key)} is not a key; write one such as solver.lr")
            if rest:
                value = {rest[0]: value}
            for name, item in self.expand({head: value}).items():
                if isinstance(item, Mapping):
                    for inner, leaf in item.items():
                        settings[(name, inner, *rest[1:])] = leaf
                else:
                    settings[(name,)] = item
        return settings

    def override(self, tree: Tree, settings: Mapping[KeyPath, object]) -> Tree:
        """An expanded tree with the settings applied. The tree itself is left unchanged."""
        mode = tree.get("mode")
        if ("mode", "type") in settings:
            old = mode.get("type", "synchronous") if isinstance(mode, dict) else None
            # Even a key that both modes have is dropped: sync_freq has another unit in each.
            if not same_mode(old, settings["mode", "type"]):
                tree = tree | {"mode": {}}
        return self.lay(tree, settings)

    def lay(self, tree: Tree, settings: Mapping[KeyPath, object]) -> Tree:
        """As `override`, but the keys of the old mode stay."""
        tree = dict(tree)
        if isinstance(listed := tree.get(DEFAULTED), list):
            now_set = set(map(join, settings))
            tree[DEFAULTED] = [key for key in listed if str(key) not in now_set]
        copies: dict[KeyPath, Tree] = {}  # each mapping is copied once, however many keys are set
        # Shorter paths first, so that params.net.depth refines params.net whatever their order.
        for path in sorted(settings, key=len):
            branch = tree
            for depth, name in enumerate(path[:-1], 1):
                if (parent := path[:depth]) not in copies:
                    inner = {} if branch.get(name) is None else branch[name]
                    if not isinstance(inner, Mapping):
                        advice = f"it must be a mapping for {join(path)} to be set"
                        raise messages.refuse([messages.bad_value(join(parent), inner, advice)])
                    branch[name] = copies[parent] = dict(inner)
                branch = copies[parent]
            branch[path[-1]] = settings[path]
        return tree


def join(path: KeyPath) -> str:
    return ".".join(map(str, path))
