"""A cluster that many runs share: four workers and two servers."""

import json
import shlex
from contextlib import closing
from itertools import count
from typing import NamedTuple

import pytest

from rainband.cli import main
from tests.chaos.rig import Rig, Trial
from tests.support.waiting import pause_all


@pytest.fixture(scope="package")
def weights_folder(tmp_path_factory):
    """The coordinator's --weights-dir."""
    return tmp_path_factory.mktemp("weights_folder")


@pytest.fixture(scope="package")
def shared_rig(weights_folder):
    workers, servers = [f"worker-{n}" for n in range(4)], ["server-0", "server-1"]
    with closing(Rig(None, workers, servers, weights_dir=weights_folder, http_port=0)) as rig:
        yield rig


@pytest.fixture
def rig(shared_rig, monkeypatch, tmp_path):
    """Commands and new clients find it through the environment, and run in an empty folder."""
    shared_rig.await_whole()
    monkeypatch.setenv("RAINBAND_ADDRESS", shared_rig.cluster.address)
    monkeypatch.setenv("RAINBAND_TOKEN", shared_rig.cluster.token)
    monkeypatch.chdir(tmp_path)
    yield shared_rig
    pause_all(shared_rig.client)
    for node in shared_rig.client.nodes():
        if node.drained:
            shared_rig.client.undrain(node.id)


@pytest.fixture
def client(rig):
    return rig.client


@pytest.fixture
def held(rig, tmp_path):
    """`held(batches, **spec)` starts a deterministic run, which waits at batch 0."""
    folders = (tmp_path / f"held-{number}" for number in count())

    def held(batches, pace=0, **spec):
        spec = {"workers": 4, "shards": 1, "deterministic": True, "checkpoint": None} | spec
        params = {"eval_samples": 8, "pace": pace}
        return Trial(rig, next(folders), "steered.py", batches, params=params, **spec).start()

    return held


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(rig, capsys):
    """`cli("show digits")` runs the command in this process."""

    def cli(arguments):
        with pytest.raises(SystemExit) as exit_:
            main(shlex.split(arguments))
        return Done(exit_.value.code, *capsys.readouterr())

    return cli
