"""What stays behind whether or not git ignores it: secrets, environments and earlier results."""

import re
from contextlib import suppress
from pathlib import Path

from rainband.calls.out_folder import METRICS, MODEL, SUMMARY
from rainband.calls.project.secret_files import SECRET, has_secret_name
from rainband.job.sources import is_environment
from rainband.reports.sweep_report import BEST, TRIALS

RESULTS = "Rainband's results"
_RESULT_NAMES = {SUMMARY, METRICS, MODEL, TRIALS, BEST, "files"}
_PLACEHOLDERS = {".gitkeep", ".keep"}
"""They are there so that an empty folder is."""


def why_unwanted(path: Path, is_folder: bool, root: Path, code: Path) -> str:
    """Empty if there is nothing against it. `code` is the model file or the script."""
    if path.name.startswith(".") and path.name not in _PLACEHOLDERS:
        return "hidden"
    if path.is_symlink():
        if not (target := path.resolve()).is_relative_to(root):
            return "a link that leads out of the project"
        way = [each for each in (target, *target.parents) if root in each.parents]
        if any(each.name[0] == "." or has_secret_name(each, each.is_dir()) for each in way):
            return "a link to a secret, or to something hidden"
    if path.name == "__pycache__":
        return "Python's cache"
    # A folder with the code in it can be an --out too, and then only the results stay.
    if path.name in _RESULT_NAMES and path.parent in code.parents and _holds_results(path.parent):
        return RESULTS
    if path not in (code, *code.parents) and has_secret_name(path, is_folder):
        return SECRET
    if not is_folder:
        return "a TensorBoard log" if path.name.startswith("events.out.tfevents.") else ""
    if is_environment(path):
        return "installed packages"
    return RESULTS if path not in code.parents and _holds_results(path) else ""


def _holds_results(folder: Path) -> bool:
    """A run's, a sweep's, or a coordinator's state. Others use such names, so look inside."""
    return (
        any((folder / name).exists() for name in (".rainband", "rainband.db"))
        or bool(re.search(rb'(?s)^\{\s*"id":.*"state":.*"steps":', _start(folder / SUMMARY)))
        or b"rank,trial,state," in _start(folder / TRIALS)
        # What a script leaves under plain Python.
        or (folder.parent.name == "runs" and [*folder.glob("*")] == [folder / "files"])
    )


def _start(file: Path) -> bytes:
    with suppress(OSError):
        if file.is_file():
            with file.open("rb") as stream:
                return stream.read(4096)
    return b""
