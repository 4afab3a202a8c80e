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
_NEW_KEYS = (
    *("script", "args", "project", "requires", "defaulted"),
    *("mode.optimizer_on", "solver.plateau", "checkpoint.resumable"),
)


def level_needed(spec: "RunSpec") -> int:
    """Of every node that takes part."""
    new_keys = spec.script, spec.project, spec.requires, spec.solver.plateau
    keeps_updater = spec.mode.type == "averaging" and spec.mode.save_updater == "local"
    new_values = keeps_updater or spec.compression == "int4" or spec.mode.type == "diloco"
    return 1 if spec.mode.workers_step or new_values or any(new_keys) else 0


def spec_for(level: int, spec_json: str) -> str:
    """Without the keys that a node of that level would refuse."""
    if level >= LEVEL:
        return spec_json
    spec = json.loads(spec_json)
    for key in _NEW_KEYS:
        section, _, name = key.rpartition(".")
        (spec[section] if section else spec).pop(name, None)
    return json.dumps(spec)
