"""What a link to the console holds in place of the token: a signed date on which it runs out."""

import hmac
import secrets

SECONDS = 3_600


def issue(token: str, now: float) -> str:
    """Each works once, so no two are the same."""
    return _signed(token, f"{int(now) + SECONDS}-{secrets.token_hex(4)}")


def is_valid(offered: str, token: str, now: float) -> bool:
    terms = offered.partition(".")[0]
    genuine = offered.isascii() and hmac.compare_digest(offered, _signed(token, terms))
    return genuine and now < int(terms.partition("-")[0])


def _signed(token: str, terms: str) -> str:
    signature = hmac.new(token.encode(), f"console link {terms}".encode(), "sha256")
    return f"{terms}.{signature.hexdigest()[:32]}"
