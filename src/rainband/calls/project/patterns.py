"""Patterns in the syntax of `.gitignore`, which `project.include` and `exclude` have too."""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase

from dulwich.ignore import translate
from dulwich.wildmatch import MalformedPattern

_WILDCARD = re.compile(r"(?<!\\)[*?\[]")


class Pattern:
    """It matches a file or a folder itself, and not what a matching folder holds."""

    def __init__(self, text: str) -> None:
        self.text, self.is_negated = text, text.startswith("!")
        self._is_for_folders = text.rstrip().endswith("/")
        body = text.rstrip().removesuffix("/") if self._is_for_folders else text
        body = re.sub(r"(?<!\\)\s+$", "", _composed(body).removeprefix("!"))
        self._parts = body.removeprefix("/").split("/")
        self._regex: re.Pattern[str] | None = None
        with suppress(MalformedPattern, re.error, UnicodeError):  # as in git, it matches nothing
            expression = translate(body.encode(errors="surrogateescape"))
            # As text, so that `?` and `[éè]` stand for a letter, and not for one of its bytes.
            self._regex = re.compile(expression.decode(errors="surrogateescape"))

    def matches(self, name: str, is_folder: bool) -> bool:
        if self._is_for_folders and not is_folder:
            return False
        return bool(self._regex and self._regex.match(_composed(name)))

    @property
    def is_specific(self) -> bool:
        """Whether it spells out the name that it matches, or at least a hidden name's dot."""
        return self._parts[-1].startswith(".") or not _WILDCARD.search(self._parts[-1])

    def leads_into(self, folder: str, by_name: bool) -> bool:
        """Whether it has a path that goes through the folder, if `by_name` with no wildcard."""
        names = _composed(folder).split("/")
        if by_name and names[-1] not in self._parts[:-1]:
            return False
        for part, name in zip(self._parts, names, strict=False):
            if part == "**":
                return True
            if not fnmatchcase(name, part):
                return False
        return len(self._parts) > len(names)


def first_match(patterns: Iterable[Pattern], name: str, is_folder: bool) -> Pattern | None:
    return next((pattern for pattern in patterns if pattern.matches(name, is_folder)), None)


def _composed(text: str) -> str:
    """macOS stores the é of a name as two characters, and a keyboard types it as one."""
    return unicodedata.normalize("NFC", text)
