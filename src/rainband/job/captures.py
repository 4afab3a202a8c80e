"""The files of a torchrun script, on their way from its ranks to the coordinator.

A snapshot may be several files from several ranks, and is of no use in part. So a rank *captures*
what has changed in its folder while its script stands still after an optimizer step, and sends
that under hidden names. Those files get their own names once every rank has sent its folder as of
one and the same step, which is then *confirmed*.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields

from rainband.job.returned import History

END = 1 << 62
"""Stands for the step after which a script has ended."""
UNCONFIRMED = "unconfirmed/"
"""Where the files go that a start has left unconfirmed. People get them, but no rank does."""

StepRange = tuple[int, int]
"""With both of its ends."""

_HIDDEN = re.compile(r"\.captured/(\d+)-(\d+)-(\d+)-(gone|file)/(.+)", re.DOTALL)


@dataclass(frozen=True)
class Captured:
    """One file, or the deletion of a file or a folder."""

    start: int
    step: int
    rank: int
    is_deletion: bool
    name: str

    @classmethod
    def from_hidden(cls, hidden: str) -> "Captured | None":
        if not (parts := _HIDDEN.fullmatch(hidden)):
            return None
        return cls(int(parts[1]), int(parts[2]), int(parts[3]), parts[4] == "gone", parts[5])

    @property
    def hidden(self) -> str:
        kind = "gone" if self.is_deletion else "file"
        return f".captured/{self.start}-{self.step}-{self.rank}-{kind}/{self.name}"


@dataclass(frozen=True)
class Provenance:
    """What is stored with such a file, in the place of a version vector."""

    start: int = 0
    rank: int = 0
    step: int = 0
    """The run's, when it was written."""
    written_ns: int = 0
    is_unconfirmed: int = 0

    @classmethod
    def of(cls, history: History) -> "Provenance":
        return cls(*(history.get(field.name, 0) for field in fields(cls)))


def latest_in_all(ranks: Iterable[Sequence[StepRange]]) -> int:
    """The latest step that lies in a range of each, or 0."""
    stacks = [sorted(ranges) for ranges in ranks]
    while stacks and all(stacks):
        step = min(stack[-1][1] for stack in stacks)
        if not (later := [stack for stack in stacks if stack[-1][0] > step]):
            return step
        for stack in later:
            stack.pop()
    return 0
