"""What a link to the console holds in place of the token: a signed date on which it runs out."""

import hmac

_SECONDS = 3_600


def issue(token: str, now: float) -> str:
    return _signed(token, str(int(now) + _SECONDS))


def is_valid(offered: str, token: str, now: float) -> bool:
    end = offered.partition(".")[0]
    genuine = offered.isascii() and hmac.compare_digest(offered, _signed(token, end))
    return genuine and now < int(end)


def _signed(token: str, end: str) -> str:
    signature = hmac.new(token.encode(), f"console link {end}".encode(), "sha256")
    return f"{end}.{signature.hexdigest()[:32]}"
