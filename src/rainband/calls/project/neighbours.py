"""Packs a model file that has no project, less the private files that it does not import."""

import warnings
from functools import cache
from pathlib import Path

from rainband.calls.project.git_rules import IGNORED, GitRules
from rainband.calls.project.secret_files import SECRET, is_secret_code
from rainband.job import bundle
from rainband.text import encodable, listed


def pack_with_neighbours(code: Path) -> tuple[bytes, dict[str, str]]:
    """Gives the bundle, and the Python files that stay behind, with the reason."""
    root, left_out = code.parent, dict[str, str]()

    @cache
    def rules_in(folder: Path) -> GitRules:
        return (GitRules.above(root) if folder == root else rules_in(folder.parent)).inside(folder)

    def is_private(file: Path) -> bool:
        way = [each for each in (file, *file.parents) if root in each.parents]
        is_ignored = any(rules_in(each.parent).ignore(each, each != file) for each in way)
        if reason := IGNORED if is_ignored else SECRET if is_secret_code(file) else "":
            left_out[file.relative_to(root).as_posix()] = reason
        return bool(reason)

    packed = bundle.pack(code, is_private)
    if names := sorted(left_out):
        warnings.warn(
            f"left out as secret or ignored by git: {encodable(listed(names, most=5))}. "
            f"To send such a file, import it by name in {code.name}",
            stacklevel=2,
        )
    return packed, {name: left_out[name] for name in names}
