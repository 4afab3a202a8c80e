"""Patterns in git's syntax, and the files of them that say what git ignores. It needs no git."""

import json
import os
import re
import subprocess
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from pathspec import GitIgnoreSpec

IGNORED = "git ignores it"
_CLASSES = {
    "alpha": "a-zA-Z",
    "digit": "0-9",
    "alnum": "a-zA-Z0-9",
    "lower": "a-z",
    "upper": "A-Z",
    "xdigit": "a-fA-F0-9",
    "space": " \t",
    "blank": " \t",
}
"""Git has these, and pathspec does not."""
_WILDCARD = re.compile(r"(?<!\\)[*?\[]")


class Pattern:
    """It matches a file or a folder itself, and not what a matching folder holds."""

    def __init__(self, text: str) -> None:
        self.text, self.is_negated = text, text.startswith("!")
        self._is_for_folders = text.rstrip().endswith("/")
        body = text.rstrip().removesuffix("/") if self._is_for_folders else text
        self._parts = body.removeprefix("/").split("/")
        body = re.sub(r"\[:(\w+):\]", lambda found: _CLASSES.get(found[1], found[0]), body)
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

    files: tuple[tuple[str, Sequence[Pattern]], ...] = ()
    """The folder at which each file's paths start, and its patterns. The last word comes first."""
    personal: tuple[Pattern, ...] = ()
    """Those of the user's global file, which hold in every repository."""

    @classmethod
    def above(cls, root: Path) -> "GitRules":
        """Of the repository around `root`. Those that would ignore `root` whole are left out."""
        way = [root, *root.parents]
        top = next((depth for depth, folder in enumerate(way) if _is_top(folder)), 0)
        personal = tuple(_read(way[top] / _global_file(root)))
        rules = cls(((_start(way[top]), personal),), personal)
        for depth in range(top, 0, -1):
            rules = rules.inside(way[depth])
            if rules.ignore(way[depth - 1], is_folder=True):
                rules = rules._sparing(way[depth - 1])
        return rules

    def _sparing(self, folder: Path) -> "GitRules":
        def others(start: str, patterns: Sequence[Pattern]) -> list[Pattern]:
            name = folder.as_posix().removeprefix(start)
            return [each for each in patterns if not each.matches(name, is_folder=True)]

        return replace(self, files=tuple((start, others(start, own)) for start, own in self.files))

    def inside(self, folder: Path) -> "GitRules":
        """With the folder's own. A repository within a repository starts afresh."""
        start, files = _start(folder), self.files
        if _is_top(folder):
            files = (
                (start, _read(_git_folder(folder) / "info" / "exclude")),
                (start, self.personal),
            )
        own = _read(folder / ".gitignore")
        return replace(self, files=((start, own), *files) if own else files)

    def ignore(self, path: Path, is_folder: bool) -> bool:
        for start, patterns in self.files:
            name = path.as_posix().removeprefix(start)
            if pattern := first_match(patterns, name, is_folder):
                return not pattern.is_negated
        return False


def first_match(patterns: Iterable[Pattern], name: str, is_folder: bool) -> Pattern | None:
    return next((pattern for pattern in patterns if pattern.matches(name, is_folder)), None)


def _start(folder: Path) -> str:
    return folder.as_posix().removesuffix("/") + "/"


def _global_file(root: Path) -> Path:
    """Git is asked, since its settings may include others. Without git, there are none."""
    with suppress(OSError, subprocess.CalledProcessError):
        asking = ["git", "-C", str(root), "config", "--path", "--get", "core.excludesFile"]
        answer = subprocess.run(asking, capture_output=True, check=True).stdout
        return Path(os.fsdecode(answer.rstrip(b"\r\n")))
    settings = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")  # noqa: PTH111
    return Path(settings, "git", "ignore")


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
    raw = file.read_bytes() if os.path.isfile(file) else b""  # noqa: PTH113 (pathlib's may raise)
    encoding = json.detect_encoding(raw)
    return raw.decode(encoding, "surrogateescape" if "8" in encoding else "replace")
