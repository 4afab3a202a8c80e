"""A run's secrets: where their values come from, and keeping those out of what is shown."""

import os
import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote

from rainband.errors import SpecError
from rainband.spec.messages import refuse
from rainband.text import both_ends
from rainband.v1.run_pb2 import Failure

_MOST_BYTES = 100_000
"""Linux starts no program that has a variable of over 128 KiB."""
_MOST_MESSAGE, _MOST_TRACEBACK = 2_000, 20_000
_SHORTEST_LINE = 8
"""Of a value that has several. A shorter one, such as a brace, gives nothing away."""


def from_environment(names: Iterable[str]) -> dict[str, str]:
    values = {name: os.environ.get(name, "") for name in names}
    check_values(list(values), values)
    return values


def check_values(names: Iterable[str], values: Mapping[str, str]) -> None:
    for name in names:
        if not (value := values.get(name)):
            sentence = f"the secret {name} has no value; set that variable where you submit the run"
            raise refuse([("secrets", sentence)])
        if re.search("[\0\ud800-\udfff]", value) or len(value.encode()) > _MOST_BYTES:
            raise SpecError(f"the secret {name} must be text, of {_MOST_BYTES:,} bytes at most")


class Mask:
    """Puts each one's name where its value stands, as it is, in Python's quotes or in a URL."""

    def __init__(self, secrets: Mapping[str, str]) -> None:
        self._names: dict[bytes, bytes] = {}
        for name, value in secrets.items():
            lines = [line.strip() for line in value.splitlines()]
            lines = [line for line in lines if len(line) >= _SHORTEST_LINE]
            for form in filter(None, (value.strip(), repr(value)[1:-1], quote(value, ""), *lines)):
                self._names[form.encode()] = f"[secret {name}]".encode()
        longest_first = sorted(self._names, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, longest_first)))

    def over_bytes(self, data: bytes) -> bytes:
        return self._pattern.sub(lambda found: self._names[found[0]], data) if self._names else data

    def hide_in(self, failure: Failure) -> None:
        if failure.ListFields():  # or else setting one would make a failure where there is none
            failure.message = self.over(failure.message)
            failure.traceback = self.over(failure.traceback, _MOST_TRACEBACK)

    def over(self, text: str, most: int = _MOST_MESSAGE) -> str:
        """A long text is cut only afterwards, since half of a secret would not be recognized."""
        return both_ends(self.over_bytes(text.encode()).decode(), most)
