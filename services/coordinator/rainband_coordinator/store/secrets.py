"""The values of runs' secrets, in a folder that no backup or mirror has.

They are encrypted with the cluster's token, so that a copy of `--state` or of an `--out` folder
gives nothing away either.
"""

import json
from collections.abc import Container, Mapping
from contextlib import suppress
from pathlib import Path

from rainband.disk.writing import write_atomically
from rainband.rpc.sealing import decrypt, encrypt


class Secrets:
    """By the id of a run, or of the sweep whose trials share them."""

    def __init__(self, folder: Path, token: str) -> None:
        self._folder, self._token = folder, token

    def of(self, holder: str) -> dict[str, str]:
        with suppress(OSError):
            if data := decrypt(self._token, holder, (self._folder / holder).read_bytes()):
                return dict(json.loads(data))
        return {}

    def add(self, holder: str, values: Mapping[str, str]) -> None:
        if values:
            data = json.dumps(self.of(holder) | dict(values)).encode()
            write_atomically(self._folder / holder, [encrypt(self._token, holder, data)], 0o600)

    def remove(self, holder: str) -> None:
        (self._folder / holder).unlink(missing_ok=True)

    def holders(self) -> list[str]:
        return [path.name for path in self._folder.glob("*")]

    def keep_only(self, holders: Container[str]) -> None:
        """For what a death has left, between a submission or a deletion and the database."""
        for holder in self.holders():
            if holder not in holders:
                self.remove(holder)
