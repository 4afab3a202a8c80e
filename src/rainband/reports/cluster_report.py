"""The cluster's own affairs in words."""

from rainband.records import Mirror
from rainband.text import duration


def mirror_text(mirror: Mirror) -> str:
    if mirror.lag_seconds is None:
        state = "has no whole copy yet"
    else:
        state = f"is {duration(mirror.lag_seconds)} behind" if mirror.lag_seconds else "is current"
    return f"{mirror.url} {state}" + (f"; {mirror.fault}" if mirror.fault else "")
