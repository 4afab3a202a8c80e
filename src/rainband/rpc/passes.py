"""What a link or a browser holds in place of the token: a signed date on which it runs out.

The coordinator stores none, so they outlast its restarts, and a new token ends them all.
"""

import hmac
from typing import NamedTuple


class Kind(NamedTuple):
    name: str
    seconds: int


LINK = Kind("link", 3_600)
SESSION = Kind("session", 7 * 86_400)


def issue(token: str, kind: Kind, now: float) -> str:
    return _signed(token, kind, str(int(now) + kind.seconds))


def is_valid(offered: str, token: str, kind: Kind, now: float) -> bool:
    end = offered.partition(".")[0]
    genuine = offered.isascii() and hmac.compare_digest(offered, _signed(token, kind, end))
    return genuine and now < int(end)


def _signed(token: str, kind: Kind, end: str) -> str:
    signature = hmac.new(token.encode(), f"console {kind.name} {end}".encode(), "sha256")
    return f"{end}.{signature.hexdigest()[:32]}"
