"""Where a user's settings and state are kept, by the XDG base directory specification."""

import os
from pathlib import Path


def config_home(home: Path | None = None) -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or (home or Path.home()) / ".config")


def state_home(home: Path | None = None) -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or (home or Path.home()) / ".local" / "state")
