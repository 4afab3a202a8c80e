"""Runs a script under torchrun itself, and under Rainband."""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import rainband
from tests.support.transport import TRANSPORT

SCRIPTS = Path(__file__).parent / "scripts"
EXITS_AT_ONCE = """
import atexit, os, runpy, sys
del sys.argv[0]
sys.path[0] = os.path.dirname(sys.argv[0])
runpy.run_path(sys.argv[0], run_name="__main__")
atexit._run_exitfuncs()
os._exit(0)
"""
"""Runs a script. While Python shuts down, one of gloo's threads may abort it."""


def under_torchrun(script, ranks, folder, *args):
    """All ranks work in the folder, which this gives."""
    folder.mkdir(exist_ok=True)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr"]
    command += ["127.0.0.1", f"--nproc-per-node={ranks}", "--no-python", sys.executable, "-c"]
    command += [EXITS_AT_ONCE, SCRIPTS / script, *map(str, args)]
    environment = os.environ | {"ACCELERATE_USE_CPU": "true"}  # as `accelerate launch --cpu`
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return folder


def reference(script, ranks):
    """The folder that torchrun leaves with the script's usual arguments. It is run only once."""
    return Path(_reference(script, ranks).name)


@functools.cache
def _reference(script, ranks):
    folder, args = tempfile.TemporaryDirectory(), ["--devices", ranks] * ("lightning" in script)
    under_torchrun(script, ranks, Path(folder.name), *args)
    return folder


class Gate:
    """A script that is given its path as --gate waits before the step that it is moved to."""

    def __init__(self, path):
        self.path = path
        self.move(0)

    def move(self, step):
        self.path.with_suffix(".new").write_text(str(step))
        self.path.with_suffix(".new").replace(self.path)


def submit(client, script, ranks, *args, **keys):
    keys = {"workers": ranks, "args": list(args), "transport": TRANSPORT, "threads": 1} | keys
    return client.submit(rainband.RunSpec(torchrun=SCRIPTS / script, **keys))


def ended(run, state="completed", timeout=90):
    info = run.wait(timeout=timeout)
    assert info.state == state, info.failure and f"{info.failure.message}\n{info.failure.traceback}"
    return info


def told(run, kind):
    return [event.text for event in run.logs() if event.kind == kind]


def returned(run, folder):
    run.save_files(folder)
    return folder / "files"


def assert_same_weights(one, other, tolerance=1e-6):
    torch.testing.assert_close(torch.load(one), torch.load(other), rtol=0, atol=tolerance)
