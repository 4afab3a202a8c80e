"""Sorts a project's files into those that travel and those that stay behind."""

import os
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path

from rainband.calls.project.git_rules import IGNORED, GitRules
from rainband.calls.project.patterns import Pattern, first_match
from rainband.calls.project.secret_files import SECRET, holds_secret
from rainband.calls.project.unwanted import why_unwanted
from rainband.errors import SpecError
from rainband.spec import limits
from rainband.spec.code import Project
from rainband.text import encodable, listed

_EXCLUDED = "in project.exclude"
_ENOUGH = 3 * limits.MAX_BUNDLE_FILES
"""Files by which it is plain where the excess lies, so that a data set is not walked to its end."""


@dataclass(frozen=True)
class Contents:
    """By their names in the project."""

    files: dict[str, Path] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    """With the reason. A folder's name ends in a slash, and stands for all that it holds."""


def survey(project: Project, code: Path) -> Contents:
    """`code`, the model file or the script, travels whatever the rules say."""
    root, walk = Path(project.root), _Walk(project, code)
    try:
        walk.visit(root, _Standing(GitRules.above(root)))
    except OSError as error:
        raise SpecError(
            f"cannot read {encodable(str(error.filename))}: {error.strerror}; "
            "mend that, or list it in project.exclude"
        ) from None
    for pattern in walk.unused:
        warnings.warn(
            f"project.include has {pattern.text}, which matches nothing; to reach into a folder "
            "that stays behind, start with that folder's path",
            stacklevel=2,
        )
    if walk.surprises:
        warnings.warn(
            f"left out as secrets: {encodable(listed(walk.surprises, most=5))}. Name a file in "
            "project.include to send it, or in project.exclude to silence this",
            stacklevel=2,
        )
    name = code.relative_to(root).as_posix()
    walk.found.left_out.pop(name, None)
    return Contents(dict(sorted((walk.found.files | {name: code}).items())), walk.found.left_out)


@dataclass(frozen=True)
class _Standing:
    """Of a file, or of a folder and so of what it holds, unless a pattern deeper in differs."""

    git: GitRules
    reason: str = ""
    """Why it stays behind, if it does."""
    is_included: bool = False
    ancestors: frozenset[Path] = frozenset()
    """With links resolved."""


class _Walk:
    def __init__(self, project: Project, code: Path) -> None:
        self._root, self._code = Path(project.root), code
        self._include, self._exclude = _patterns(project.include), _patterns(project.exclude)
        self.found = Contents()
        self.unused = list(self._include)
        self.surprises: list[str] = []
        """Secrets that the user has not said should stay."""

    def visit(self, folder: Path, standing: _Standing) -> None:
        ancestors = standing.ancestors | {folder.resolve()}
        standing = replace(standing, git=standing.git.inside(folder), ancestors=ancestors)
        with os.scandir(folder) as entries:
            paths = [Path(entry) for entry in sorted(entries, key=lambda entry: entry.name)]
        for path in paths:
            if len(self.found.files) >= _ENOUGH:
                self.unused.clear()
                return
            name = path.relative_to(self._root).as_posix()
            if (reason := self._take(path, name, standing)) not in ("", standing.reason):
                self.found.left_out[f"{name}/" if _is_folder(path) else name] = reason

    def _take(self, path: Path, name: str, outer: _Standing) -> str:
        """Gives the reason, if it stays behind."""
        is_folder = _is_folder(path)
        if not (is_folder or os.path.isfile(path) or _is_forbidden(path)):  # noqa: PTH113
            return "a broken link" if path.is_symlink() else "not a plain file"
        if is_folder and path.resolve() in outer.ancestors:
            return "a link that leads back up"
        own = self._judge(path, name, is_folder, outer)
        if not is_folder and not own.reason:
            self.found.files[name] = path
        by_name = own.reason not in (IGNORED, _EXCLUDED, outer.reason)
        is_sought = (pattern.leads_into(name, by_name) for pattern in self._include)
        if is_folder and (not own.reason or any(is_sought)):
            self.visit(path, own)
        return own.reason

    def _judge(self, path: Path, name: str, is_folder: bool, outer: _Standing) -> _Standing:
        wanted = [pattern for pattern in self._include if pattern.matches(name, is_folder)]
        self.unused = [pattern for pattern in self.unused if pattern not in wanted]
        is_named = any(pattern.is_specific for pattern in wanted)
        excluded = first_match(self._exclude, name, is_folder)
        if excluded and (excluded.is_specific or not is_named):
            return replace(outer, reason=_EXCLUDED)
        if is_named:
            return replace(outer, reason="", is_included=True)
        if outer.reason and not (wanted or is_folder):
            return outer
        is_included = outer.is_included or bool(wanted)
        is_ignored = not is_included and outer.git.ignore(path, is_folder)
        reason = why_unwanted(path, is_folder, self._root, self._code)
        reason = reason or ("" if wanted else outer.reason) or (IGNORED if is_ignored else "")
        if not (reason or is_folder) and holds_secret(path):  # last, as it must open the file
            reason = SECRET
        if reason == SECRET != outer.reason and not is_ignored and path != self._code:
            self.surprises.append(f"{name}/" if is_folder else name)
        return replace(outer, reason=reason, is_included=is_included)


def _patterns(texts: list[str]) -> list[Pattern]:
    """The specific ones first. People start a path with `./`, which git would not match."""
    patterns = [Pattern(text[1:] if text.startswith("./") else text) for text in texts]
    return sorted(patterns, key=lambda pattern: not pattern.is_specific)


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112 (pathlib's raises where it may not look)


def _is_forbidden(path: Path) -> bool:
    """It is in a folder that can be listed but not entered, which is worth an error."""
    return not os.path.lexists(path)
