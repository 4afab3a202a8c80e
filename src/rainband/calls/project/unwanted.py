"""What stays behind whether or not git ignores it: secrets, environments and earlier results."""

import re
from contextlib import suppress
from pathlib import Path

from rainband.calls.out_folder import METRICS, MODEL, SUMMARY
from rainband.calls.sweep_report import BEST, TRIALS
from rainband.job.sources import is_environment

RESULTS = "Rainband's results"
_RESULT_NAMES = {SUMMARY, METRICS, MODEL, TRIALS, BEST, "files"}
_PLACEHOLDERS = {".gitkeep", ".keep"}
"""They are there so that an empty folder is."""
_KEY_NAME = re.compile(
    r"(?i)id_(rsa|dsa|ecdsa|ed25519)(_sk)?|(.*\.)?token|.*\.(key|p12|pfx|jks|keystore|ppk)"
)
# As a file of its own, or as a string in JSON or YAML.
_KEY_TEXT = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(\s|\\[rn])+[A-Za-z0-9+/]{4}")
_LARGEST_KEY_FILE = 100_000


def why_unwanted(path: Path, is_folder: bool, root: Path, code: Path) -> str:
    """Empty if there is nothing against it. `code` is the model file or the script."""
    if path.name.startswith(".") and path.name not in _PLACEHOLDERS:
        return "hidden"
    if path.is_symlink():
        if not (target := path.resolve()).is_relative_to(root):
            return "a link that leads out of the project"
        names = target.relative_to(root).parts
        if any(name.startswith(".") for name in names) or _KEY_NAME.fullmatch(target.name):
            return "a link to a key, or to something hidden"
    if path.name == "__pycache__":
        return "Python's cache"
    # A folder with the code in it can be an --out too, and then only the results stay.
    if path.name in _RESULT_NAMES and path.parent in code.parents and _holds_results(path.parent):
        return RESULTS
    if not is_folder:
        if path.name.startswith("events.out.tfevents."):
            return "a TensorBoard log"
        return "a key" if _KEY_NAME.fullmatch(path.name) else ""
    if is_environment(path):
        return "installed packages"
    return RESULTS if path not in code.parents and _holds_results(path) else ""


def holds_key(file: Path) -> bool:
    return file.stat().st_size <= _LARGEST_KEY_FILE and bool(_KEY_TEXT.search(file.read_bytes()))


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
