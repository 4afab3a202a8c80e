"""One file of a dataset, as it was when the run began."""

from datetime import datetime
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from rainband import stores
from rainband.errors import DataError

_STAMPS = "ETag", "etag", "blob_id", "mtime", "LastModified", "Last-Modified", "modify", "created"
"""What the stores call that which changes with the contents, the surest first."""


class File(NamedTuple):
    place: Path | str
    """A path on this machine, or a URL."""
    size: int
    version: str

    @classmethod
    def on_disk(cls, path: Path) -> "File":
        try:
            status = path.stat()
        except OSError as error:
            raise DataError(f"cannot read {path}: {error.strerror}") from None
        return cls(path, status.st_size, str(status.st_mtime_ns))

    @classmethod
    def in_store(cls, url: str, details: dict[str, Any]) -> "File":
        if details.get("size") is None:
            raise DataError(f"the store does not tell the size of {stores.shown(url)}")
        stamp = next((details[name] for name in _STAMPS if details.get(name)), "")
        # A listing and a look at one file may spell the same stamp differently.
        stamp = stamp.timestamp() if isinstance(stamp, datetime) else stamp
        return cls(url, int(details["size"]), str(stamp).strip('"'))

    def __str__(self) -> str:
        return stores.shown(self.place) if isinstance(self.place, str) else str(self.place)

    @property
    def is_remote(self) -> bool:
        return isinstance(self.place, str)

    @property
    def name(self) -> str:
        is_on_web = isinstance(self.place, str) and self.place.startswith("http")
        return PurePath(str(self) if is_on_web else self.place).name  # without a query

    @property
    def identity(self) -> bytes:
        place = self.place if isinstance(self.place, str) else str(self.place.absolute())
        return repr((place, self.size, self.version)).encode()

    def check_against(self, present: "File") -> None:
        if present != self:
            raise DataError(f"{self} has changed since the run began")
