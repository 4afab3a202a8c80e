"""Where the coordinator is. One that has a mirror may come back on another machine.

Its nodes are told the URLs of a signpost in the mirror, which each head writes its address on.
"""

import json
import urllib.request
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from rainband import stores
from rainband.disk.writing import write_atomically
from rainband.errors import RainbandError
from rainband.rpc.address import MACHINE_DOMAIN, Address

_READ_SECONDS = 10.0
_MOST_BYTES = 10_000


@dataclass(frozen=True)
class Signpost:
    head: str
    """Tells one head's state folder from the next one's."""
    address: str

    @classmethod
    def parse(cls, data: bytes) -> "Signpost":
        fields = json.loads(data)
        return cls(str(fields["head"]), str(fields["address"]))

    @property
    def data(self) -> bytes:
        return json.dumps(asdict(self)).encode()


class Head:
    def __init__(self, given: Address, file: Path | None = None) -> None:
        """What it learns lasts in the `file`, for as long as the same address is `given`."""
        self._given, self._file = given, file
        self.address = given
        self._signposts: list[str] = []
        with suppress(OSError, ValueError, KeyError):
            noted = json.loads(file.read_bytes()) if file else {}
            if noted["given"] == str(given):
                self.address, self._signposts = Address.parse(noted["now"]), noted["signposts"]

    def hear(self, signposts: Sequence[str]) -> None:
        if signposts and list(signposts) != self._signposts:
            self._signposts = list(signposts)
            self._note()

    def look(self) -> bool:
        """For when it does not answer. True if it has moved."""
        address = next(filter(None, map(_read, self._signposts)), self.address)
        if address == self.address:
            return False
        self.address = address
        self._note()
        return True

    def _note(self) -> None:
        noted = {"given": str(self._given), "now": str(self.address), "signposts": self._signposts}
        with suppress(RainbandError):  # a full disk must not cost the node its coordinator
            if self._file:
                write_atomically(self._file, [json.dumps(noted).encode()], 0o600)


def _read(url: str) -> Address | None:
    """Whoever is there must still show a certificate for that host, from the cluster's CA."""
    with suppress(Exception):  # each store has errors of its own
        if url.startswith(("http://", "https://")):  # fsspec would quote its signature anew
            with urllib.request.urlopen(url, timeout=_READ_SECONDS) as response:
                data = response.read(_MOST_BYTES)
        else:
            store, path = stores.locate(url)
            data = store.cat_file(path)
        text = Signpost.parse(data).address
        return None if MACHINE_DOMAIN in text.lower() else Address.parse(text)
    return None
