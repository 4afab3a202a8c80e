"""What the user's code writes in a project's folder, which goes back as part of `run.files`."""

from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from pathlib import Path

from rainband.job.returned import MAX_FILES, PROJECT
from rainband.trainer.files import reading
from rainband.trainer.files.reading import Stamp

_DOWNLOAD_BYTES, _DOWNLOAD_FILES = 10**7, 100
_MOST_FILES = MAX_FILES // 2
"""The rest of the limit is kept for `run.files` itself."""


class ProjectFolder:
    """Made before the user's code runs. Its files are named by a prefix and their paths."""

    def __init__(self, path: Path, prefix: str = PROJECT) -> None:
        self.path, self._prefix = path.resolve(), prefix
        self._given = self._files()
        """Those that every worker has without the lead, as long as they stay unchanged."""
        self._downloads: list[str] = []

    def leave_out_downloads(self, besides: Container[str] = ()) -> None:
        """As training begins. Each worker writes what is here by now, and much of it is data."""
        written = {name: new for name, new in self._written().items() if name not in besides}
        for top, files in _by_top(written).items():
            size = sum(stamp.size for stamp in files.values())
            if size > _DOWNLOAD_BYTES or len(files) > _DOWNLOAD_FILES:
                self._given |= files
                self._downloads.append(top)

    def scan(self, refuse: Callable[[str, str], None]) -> dict[str, Stamp]:
        """The files that are new or changed. `refuse` hears of those that are left out."""
        for top in self._downloads:
            refuse(
                self._prefix + top, "what it held when training began is taken for downloaded data"
            )
        found: dict[str, Stamp] = {}
        for top, files in sorted(_by_top(self._written()).items(), key=lambda each: len(each[1])):
            if len(found) + len(files) > _MOST_FILES:
                refuse(self._prefix + top, f"a project may send back {_MOST_FILES:,} files")
            else:
                found |= {self._prefix + name: stamp for name, stamp in files.items()}
        return found

    def _written(self) -> dict[str, Stamp]:
        return {name: new for name, new in self._files().items() if self._given.get(name) != new}

    def _files(self) -> dict[str, Stamp]:
        """Links to data that lies elsewhere are usual here, and are passed over in silence."""
        return reading.scan(self.path, lambda *_: None, _is_cache)


def _is_cache(name: str) -> bool:
    return name.startswith(".") or name.rpartition("/")[2] in ("__pycache__", ".cache")


def _by_top(files: Mapping[str, Stamp]) -> dict[str, dict[str, Stamp]]:
    """By the project's own entry that holds them."""
    groups: defaultdict[str, dict[str, Stamp]] = defaultdict(dict)
    for name, stamp in files.items():
        groups[name.partition("/")[0]][name] = stamp
    return groups
