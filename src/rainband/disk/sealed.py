"""Small JSON files that carry their own checksum."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

_KEY = "checksum"


def seal(fields: Mapping[str, Any]) -> bytes:
    return json.dumps({**fields, _KEY: _checksum(fields)}, indent=2).encode()


def unseal(data: bytes) -> dict[str, Any]:
    """Raises ValueError if it has changed. What the first release wrote has no checksum."""
    fields = json.loads(data)
    if not isinstance(fields, dict):
        raise ValueError("it is not a JSON object")
    if _KEY in fields and fields.pop(_KEY) != _checksum(fields):
        raise ValueError("it does not match its checksum")
    return fields


def _checksum(fields: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest()
