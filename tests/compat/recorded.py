"""What each release left in `releases/COMMIT/`. `record.py` writes it, and it never changes.

state.zip           a coordinator's `--state` folder, as `state/`; what the release said of it, as
                    `reported/`; and what it made of it when it went on, as `finished/`. From
                    the second release on, also the folders of the user ada and the machine box,
                    as `homes/`, and `invitations/`. Their keys and tokens are for nothing else.
interrupted.zip     a project whose `rainband train` got Ctrl-C, as `project/`; and the `--out`
                    folder that the release made by resuming it, as `finished/`
surface.txt         what programs can see by importing it: see `surface.py`
outputs.txt         the same for what a cluster prints and serves
protos.binpb        its protocol, as an image for `buf breaking`
"""

import zipfile
from pathlib import Path

FOLDER = Path(__file__).with_name("releases")
RELEASES = sorted(path.parent for path in FOLDER.glob("*/surface.txt"))

RECORDED_IN = Path("/tmp/rainband-release")
"""Runs keep the path of their model file, so they are made where that says nothing of anyone."""
ANY_HOST = "HOST"
"""Stands for the host's name in that of a joined machine's folder."""


def unpack(archive, folder):
    with zipfile.ZipFile(archive) as packed:
        packed.extractall(folder)
    return folder


def read_lines(path):
    return path.read_text(encoding="utf-8").splitlines()
