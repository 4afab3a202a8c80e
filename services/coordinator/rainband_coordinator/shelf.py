"""The folder of starting weights that the operator offers with `--weights-dir`."""

import os
from contextlib import suppress
from pathlib import Path

from rainband.errors import NotFoundError, SpecError


class Shelf:
    def __init__(self, folder: Path | None) -> None:
        if folder is not None and not folder.is_dir():
            raise SpecError(f"--weights-dir is {folder}, which is not a folder")
        self._folder = folder and folder.resolve()

    def find(self, name: str) -> Path:
        """A link counts as the file that it leads to, so no name reaches outside the folder."""
        if self._folder is None:
            raise NotFoundError("the coordinator was started without --weights-dir")
        with suppress(OSError, RuntimeError):
            path = (self._folder / name).resolve()
            if path.is_relative_to(self._folder) and path.is_file() and os.access(path, os.R_OK):
                return path
        raise NotFoundError("the coordinator's --weights-dir has no such file that it can read")
