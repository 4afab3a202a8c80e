"""Which release this is. A cluster's coordinator and nodes are all of one."""

from rainband.text import abridged

VERSION = "0.3.0"
_UNSTATED = "0.1.0"
"""The only release that does not say which it is."""


def release_conflict(who: str, theirs: str, coordinators: str) -> str | None:
    """Why a node or a machine cannot be in a coordinator's cluster, if it cannot."""
    if theirs == coordinators:
        return None
    own, wanted = (abridged(version or _UNSTATED) for version in (theirs, coordinators))
    return (
        f"{who} has Rainband {own} and the coordinator has {wanted}, but a cluster runs one "
        f"release; upgrade whichever is older, and start {who} again"
    )
