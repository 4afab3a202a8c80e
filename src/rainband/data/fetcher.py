"""Brings the files that will soon be read into the cache, in the background."""

import os
import threading
from contextlib import suppress

from rainband.data import cache
from rainband.data.file import File

_THREADS = 4


class Fetcher:
    """Of one process. Its threads end when they have nothing to do, and delay no exit."""

    def __init__(self, limit: int) -> None:
        self.pid, self._limit = os.getpid(), limit
        self._lock = threading.Lock()
        self._wanted: list[File] = []
        self._waiting: list[File] = []
        self._begun: set[File] = set()
        self._held: dict[File, cache.Copy] = {}

    def want(self, files: list[File]) -> None:
        """These, the most urgent first, in place of those that were wanted before."""
        if files == self._wanted:
            return
        with self._lock:
            self._wanted = files
            self._held = {file: self._held[file] for file in files if file in self._held}
            self._waiting = [f for f in files if f not in self._held and f not in self._begun]
            while len(self._begun) < _THREADS and (file := self._next()):
                threading.Thread(target=self._fetch, args=(file,), daemon=True).start()

    def copy_of(self, file: File) -> cache.Copy:
        return self._held.get(file) or cache.copy_of(file, self._limit)

    def _next(self) -> File | None:
        if not self._waiting:
            return None
        self._begun.add(file := self._waiting.pop(0))
        return file

    def _fetch(self, file: File | None) -> None:
        while file:
            copy = None
            with suppress(Exception):  # whoever needs the file tries again, and is told
                copy = cache.copy_of(file, self._limit, can_wait=True)
            with self._lock:
                if copy and file in self._wanted:
                    self._held[file] = copy
                self._begun.remove(file)
                file = self._next()
