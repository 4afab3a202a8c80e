"""Which release this is, and which nodes can work on which runs while a cluster is upgraded."""

import json

VERSION = "0.2.0"
LEVEL = 1
"""Rises with each release whose nodes ask more of each other. A node serves its own and lower."""
RELEASES = ("0.1.0", VERSION)
"""By level, the first release that has it."""


def spec_for(level: int, spec_json: str) -> str | None:
    """Without the keys that a node of that level would refuse. None if it cannot do without."""
    if level >= LEVEL:
        return spec_json
    spec = json.loads(spec_json)
    return None if spec["mode"].pop("optimizer_on", None) == "workers" else json.dumps(spec)
