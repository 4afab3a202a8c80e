"""Where a user's settings, state and caches are kept, by the XDG base directory specification."""

import os
from pathlib import Path


def config_home(home: Path | None = None) -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or (home or Path.home()) / ".config")


def cache_home(home: Path | None = None) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or (home or Path.home()) / ".cache")


def state_home(home: Path | None = None) -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or (home or Path.home()) / ".local" / "state")
