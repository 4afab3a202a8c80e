"""Patterns in git's syntax, and the files of them that say what git ignores. It needs no git."""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from pathspec import GitIgnoreSpec

_WILDCARD = re.compile(r"(?<!\\)[*?\[]")


class Pattern:
    """It matches a file or a folder itself, and not what a matching folder holds."""

    def __init__(self, text: str) -> None:
        self.text, self.is_negated = text, text.startswith("!")
        self._is_for_folders = text.rstrip().endswith("/")
        body = text.rstrip().removesuffix("/") if self._is_for_folders else text
        self._parts = body.removeprefix("/").split("/")
        self._regexes: list[re.Pattern[str]] = []
        with suppress(ValueError, re.error):  # as in git, one that is malformed matches nothing
            compiled = GitIgnoreSpec.from_lines([body]).patterns
            self._regexes = [regex for each in compiled if (regex := getattr(each, "regex", None))]

    def matches(self, name: str, is_folder: bool) -> bool:
        if self._is_for_folders and not is_folder:
            return False
        # The expression's only group is the slash after a folder that holds `name`.
        return any((found := r.search(name)) and not found.lastgroup for r in self._regexes)

    @property
    def is_specific(self) -> bool:
        """Whether it spells out the name that it matches, or at least a hidden name's dot."""
        return self._parts[-1].startswith(".") or not _WILDCARD.search(self._parts[-1])

    def leads_into(self, folder: str, by_name: bool) -> bool:
        """Whether it has a path that goes through the folder, if `by_name` with no wildcard."""
        names = folder.split("/")
        if by_name and names[-1] not in self._parts[:-1]:
            return False
        for part, name in zip(self._parts, names, strict=False):
            if part == "**":
                return True
            if not fnmatchcase(name, part):
                return False
        return len(self._parts) > len(names)


@dataclass(frozen=True)
class GitRules:
    """Those that hold in one folder."""

    files: tuple[tuple[str, list[Pattern]], ...] = ()
    """The folder at which each file's paths start, and its patterns. The last word comes first."""

    @classmethod
    def above(cls, root: Path) -> "GitRules":
        """Of the repository around `root`. Those that would ignore `root` whole are left out."""
        rules, way = cls(), [root, *root.parents]
        top = next((depth for depth, folder in enumerate(way) if _is_top(folder)), 0)
        for depth in range(top, 0, -1):
            rules = rules.inside(way[depth])
            if rules.ignore(way[depth - 1], is_folder=True):
                rules = rules._sparing(way[depth - 1])
        return rules

    def _sparing(self, folder: Path) -> "GitRules":
        def others(start: str, patterns: list[Pattern]) -> list[Pattern]:
            name = folder.as_posix().removeprefix(start)
            return [each for each in patterns if not each.matches(name, is_folder=True)]

        return GitRules(tuple((start, others(start, patterns)) for start, patterns in self.files))

    def inside(self, folder: Path) -> "GitRules":
        """With the folder's own. A repository within a repository starts afresh."""
        start, files = folder.as_posix().removesuffix("/") + "/", self.files
        if _is_top(folder):
            files = ((start, _read(_git_folder(folder) / "info" / "exclude")),)
        own = _read(folder / ".gitignore")
        return GitRules(((start, own), *files) if own else files)

    def ignore(self, path: Path, is_folder: bool) -> bool:
        for start, patterns in self.files:
            name = path.as_posix().removeprefix(start)
            if pattern := first_match(patterns, name, is_folder):
                return not pattern.is_negated
        return False


def first_match(patterns: Iterable[Pattern], name: str, is_folder: bool) -> Pattern | None:
    return next((pattern for pattern in patterns if pattern.matches(name, is_folder)), None)


def _is_top(folder: Path) -> bool:
    return os.path.lexists(folder / ".git")


def _git_folder(top: Path) -> Path:
    """In a worktree or a submodule, `.git` is a file that says where it is."""
    git = top / ".git"
    if git.is_file():
        git = top / _text(git).strip().removeprefix("gitdir: ")
    return git / _text(git / "commondir").strip()


def _read(file: Path) -> list[Pattern]:
    lines = _text(file).splitlines()
    return [Pattern(line) for line in reversed(lines) if line.strip() and line[0] != "#"]


def _text(file: Path) -> str:
    """PowerShell writes UTF-16. Stray bytes stay as they do in a file's name."""
    raw = file.read_bytes() if file.is_file() else b""
    encoding = json.detect_encoding(raw)
    return raw.decode(encoding, "surrogateescape" if "8" in encoding else "replace")
