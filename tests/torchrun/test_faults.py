"""A torchrun script whose servers, workers and coordinator die."""

import signal
from contextlib import closing

import pytest

from tests.chaos.rig import Rig
from tests.support.waiting import wait_for
from tests.torchrun.support import (
    Gate,
    assert_same_weights,
    ended,
    returned,
    submit,
    told,
    under_torchrun,
)

pytestmark = pytest.mark.long
STEPS = "--steps", 150


def test_it_ends_with_torchruns_weights_whatever_dies(tmp_path):
    gate = Gate(tmp_path / "gate")
    with closing(Rig()) as rig:
        run = submit(rig.client, "recurrent.py", 2, *STEPS, "--gate", gate.path, shards=2)

        def pass_step(step, until):
            """The steps go on while the next fault strikes."""
            gate.move(until)
            return wait_for(lambda: (info := run.info()).steps >= step and info)

        rig.end(pass_step(5, 40).servers[0])
        rig.end(pass_step(39, 80).servers[-1])
        rig.end(pass_step(79, 90).servers[0], signal.SIGTERM)
        rig.end("coordinator")
        info = pass_step(89, 90)
        assert not [line for line in told(run, "output") if "resuming" in line]
        wait_for(lambda: (returned(run, tmp_path) / "snapshot/shared.pt").exists())
        rig.end(info.workers[1])
        wait_for(lambda: any("resuming" in line for line in told(run, "output")))
        rig.client.drain(pass_step(119, 120).workers[0])
        gate.move(10**9)
        info, ours = ended(run), returned(run, tmp_path)
        notices = told(run, "notice")
        steps = [point.step for point in run.metrics() if point.kind == "train"]

    theirs = under_torchrun("recurrent.py", 2, tmp_path / "torchrun", *STEPS)
    assert_same_weights(ours / "weights1.pt", theirs / "weights0.pt", tolerance=0)
    assert sum("starting all ranks again" in text for text in notices) == 1
    assert not any("from nothing" in text for text in notices)
    assert info.steps == steps[-1] == 149
