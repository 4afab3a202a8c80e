"""Which release this is, and which nodes can work on which runs while a cluster is upgraded."""

import json
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rainband.spec import RunSpec

VERSION = "0.2.0"
LEVEL = 1
"""Rises with each release whose nodes ask more of each other. A node serves its own and lower."""
RELEASES = ("0.1.0", VERSION)
"""By level, the first release that has it."""


def level_needed(spec: "RunSpec") -> int:
    """Of every node that takes part."""
    return 1 if spec.mode.workers_step else 0


def spec_for(level: int, spec_json: str) -> str:
    """Without the keys that a node of that level would refuse."""
    if level >= LEVEL:
        return spec_json
    spec = json.loads(spec_json)
    spec["mode"].pop("optimizer_on", None)
    return json.dumps(spec)
