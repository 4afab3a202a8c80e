"""The files that say what git ignores, and which of them wins. It needs no git or repository.

dulwich's `IgnoreFilterManager` would let files travel that git ignores: it misreads a byte-order
mark, ranks the global file above `info/exclude`, and skips the `includeIf` of `~/.gitconfig`.
"""

import json
import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from rainband.calls.project.patterns import Pattern, first_match

IGNORED = "git ignores it"


@dataclass(frozen=True)
class GitRules:
    """Those that hold in one folder."""

    files: tuple[tuple[str, Sequence[Pattern]], ...] = ()
    """The folder at which each file's paths start, and its patterns. Those that win come first."""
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
