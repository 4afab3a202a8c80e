"""The folder of starting weights that the operator offers with `--weights-dir`."""

import os
from contextlib import suppress
from itertools import islice
from pathlib import Path

from rainband.errors import NotFoundError, SpecError

_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")


class WeightsFolder:
    def __init__(self, folder: Path | None) -> None:
        if folder is not None and not folder.is_dir():
            raise SpecError(f"--weights-dir is {folder}, which is not a folder")
        self._folder = folder and folder.resolve()

    def names(self, limit: int) -> list[str]:
        """Of its files that look like weights, up to two folders down."""
        if (folder := self._folder) is None:
            return []
        paths = (path for depth in range(3) for path in folder.glob("*/" * depth + "*"))
        found = islice((path for path in paths if path.suffix in _SUFFIXES), limit)
        return sorted(str(path.relative_to(folder)) for path in found)

    def find(self, name: str) -> Path:
        """A link counts as the file that it leads to, so no name reaches outside the folder."""
        if self._folder is None:
            raise NotFoundError("the coordinator was started without --weights-dir")
        with suppress(OSError, RuntimeError):
            path = (self._folder / name).resolve()
            if path.is_relative_to(self._folder) and path.is_file() and os.access(path, os.R_OK):
                return path
        raise NotFoundError("the coordinator's --weights-dir has no such file that it can read")
