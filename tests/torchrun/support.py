"""Runs a script under torchrun itself, and under Rainband."""

import subprocess
import sys
from pathlib import Path

import torch

import rainband
from tests.support.transport import TRANSPORT

SCRIPTS = Path(__file__).parent / "scripts"


def under_torchrun(script, ranks, folder, *args):
    """All ranks work in the folder, which this gives."""
    folder.mkdir(exist_ok=True)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr"]
    command += ["127.0.0.1", f"--nproc-per-node={ranks}", SCRIPTS / script, *map(str, args)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return folder


def submit(client, script, ranks, *args, **keys):
    keys = {"workers": ranks, "args": list(args), "transport": TRANSPORT, "threads": 1} | keys
    return client.submit(rainband.RunSpec(torchrun=SCRIPTS / script, **keys))


def ended(run, state="completed"):
    info = run.wait(timeout=90)
    assert info.state == state, info.failure
    return info


def told(run, kind):
    return [event.text for event in run.logs() if event.kind == kind]


def returned(run, folder):
    run.save_files(folder)
    return folder / "files"


def assert_same_weights(one, other, tolerance=1e-6):
    torch.testing.assert_close(torch.load(one), torch.load(other), rtol=0, atol=tolerance)
