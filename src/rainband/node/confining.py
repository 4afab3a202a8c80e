"""What `up`, `join` and `rainband-worker` can be told about confining users' code."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from rainband.node import landlock
from rainband.node.flags import flag

NO_LANDLOCK = (
    "this system has no Landlock to hide credentials from users' code, so its workers take only "
    "admins' runs; --allow-unconfined lets them take everyone's"
)


@dataclass(frozen=True)
class ConfinementFlags:
    hide: Annotated[
        list[Path] | None,
        flag("hide", "One more file or folder to hide from users' code. Repeatable.", "PATH"),
    ] = None
    allow_unconfined: Annotated[
        bool,
        flag("allow-unconfined", "Take users' runs even where their code cannot be confined."),
    ] = False

    @property
    def admins_only(self) -> bool:
        return not (self.allow_unconfined or landlock.version())

    def for_worker(self, state: Path) -> list[str]:
        """The flags of a worker that this process starts, and that must hide its `state`."""
        # The worker does not inherit these variables, so it would not know of their files.
        named = (os.environ.get(f"RAINBAND_{n}") for n in ("TOKEN_FILE", "TLS_KEY", "TLS_CA_KEY"))
        hidden = [*(self.hide or ()), state, *map(Path, filter(None, named))]
        words = [f"--hide={path.absolute()}" for path in hidden]
        return words + ["--allow-unconfined"] * self.allow_unconfined
