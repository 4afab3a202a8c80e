"""A store that keeps its files on the disk, notes what it is asked, and fails on demand."""

from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

_DISK = LocalFileSystem()


class FaultyStore(fsspec.AbstractFileSystem):
    protocol, root_marker = "faulty", "/"
    requests = []  # noqa: RUF012
    """Each one's verb, the file's name, and the bytes that were sent."""
    faults = {}  # noqa: RUF012
    """By verb, what the next requests meet: an error, or a function of the local target."""

    @classmethod
    def downloads(cls):
        return [name for verb, name, _ in cls.requests if verb == "get"]

    def _meet(self, verb, path, size=0, target=None):
        self.requests.append((verb, Path(path).name, size))
        if self.faults.get(verb):
            if isinstance(fault := self.faults[verb].pop(0), Exception):
                raise fault
            fault(target)

    def ls(self, path, detail=True, **_):
        self._meet("list", path)
        return _DISK.ls(path, detail)

    def info(self, path, **_):
        self._meet("info", path)
        return _DISK.info(path)

    def cat_file(self, path, start=None, end=None):
        data = _DISK.cat_file(path, start, end)
        self._meet("range", path, len(data))
        return data

    def get_file(self, rpath, lpath):
        Path(lpath).write_bytes(data := Path(rpath).read_bytes())
        self._meet("get", rpath, len(data), Path(lpath))


fsspec.register_implementation("faulty", FaultyStore, clobber=True)
