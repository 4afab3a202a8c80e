"""Which of this machine's files a user's code must not read, and which it must not change."""

import importlib.util
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from rainband.disk import xdg
from rainband.security import Security
from rainband_worker.process.confinement import Confinement

_PACKAGES = "rainband", "rainband_coordinator", "rainband_ps", "rainband_worker"


def confinement_for(own: list[Path], security: Security, hide: Sequence[Path]) -> Confinement:
    """For a trainer that has the folders `own` to itself, on a worker with these credentials."""
    home = Path(os.path.expanduser("~"))  # noqa: PTH111, since an account may have no home
    config, states = xdg.config_home(home), xdg.state_home(home)
    personal = [config / "rainband", states / "rainband", home / ".ssh"]
    if home == Path(tempfile.gettempdir()):  # as in the images, where nobody will log in later
        personal = list(filter(os.path.exists, personal))
    # A trainer makes its own calls, with the worker's certificate if that has one.
    needed = [path for path in (security.tls_ca, security.tls_cert, security.tls_key) if path]
    given = [security.token_file] if security.token_file else []
    by_hand = [Path(os.environ.get("RAINBAND_STATE") or "rainband-state")]
    by_hand += _made_with([*given, *needed])
    return Confinement(
        hidden=[*hide, *personal, *given, *filter(os.path.exists, by_hand)],
        read_only=[*needed, *_installation(), *_run_at_login(home, config)],
        own=own,
        overlays=states / "rainband-files",
    )


def _made_with(files: Sequence[Path]) -> Iterator[Path]:
    """The other secrets in a folder that `rainband certs` made."""
    for folder in {file.parent for file in files}:
        yield from (folder / "token", folder / "node-token", *folder.glob("*.key"))


def _run_at_login(home: Path, config: Path) -> list[Path]:
    """The account would run what is put there unconfined. Those that are missing cannot be made."""
    settings = [path for path in home.glob(".*") if path.is_file()]
    folders = config / "systemd", config / "autostart", home / ".local/bin", home / ".local/lib"
    return [*settings, *filter(os.path.exists, folders)]


def _installation() -> Iterator[Path]:
    """Whoever could change it would be running in the services after their next start."""
    yield from map(Path, (sys.prefix, sys.base_prefix))
    for spec in map(importlib.util.find_spec, _PACKAGES):
        if spec and spec.origin:
            yield Path(spec.origin).parents[1]
