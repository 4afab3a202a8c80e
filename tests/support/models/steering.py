"""Lets a test see and hold the trainers of an unshuffled one-epoch run, through `params.folder`.

- `batches.log` gets a line for each batch that is computed: the time, the process and the batch.
- `gate` holds a number. A trainer waits before any batch from that one on, and shows it with a
  file `PID.held-NUMBER`. `PID.pass` lets that one trainer through.
- `params.pace` is the seconds that a batch takes, until there is a file `hurry`.
- While there is a file `hold-saves`, a trainer that saves `Saves` waits, shown by `PID.saving`.
- Batch `params.crash_at` raises: only the first time, unless `params.crash_always`.
"""

import os
import time
from contextlib import suppress
from pathlib import Path


class Saves:
    def __init__(self, params):
        self.folder = Path(params["folder"])
        self.has_begun = False

    def state_dict(self):
        while (self.folder / "hold-saves").exists() and self.has_begun:
            (self.folder / f"{os.getpid()}.saving").touch()
            time.sleep(0.01)
        self.has_begun = True  # `run.keep` tries it once
        return {}

    def load_state_dict(self, state):
        pass


def visit(samples, params):
    folder, batch = Path(params["folder"]), int(samples[0]) // params["batch_size"]
    pid = os.getpid()
    while batch >= (gate := int((folder / "gate").read_text())):
        if (folder / f"{pid}.pass").exists():
            break
        if not (held := folder / f"{pid}.held-{gate}").exists():
            held.touch()
        time.sleep(0.01)
    if batch == params.get("crash_at"):
        with suppress(FileExistsError):
            (folder / "crashed").touch(exist_ok=params.get("crash_always", False))
            raise ValueError(f"batch {batch} is cursed")
    if params.get("pace") and not (folder / "hurry").exists():
        time.sleep(params["pace"])
    with (folder / "batches.log").open("a") as log:
        log.write(f"{time.monotonic()} {pid} {batch}\n")
