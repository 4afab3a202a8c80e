"""A cluster that many runs share: four workers and two servers."""

import json
import shlex
from contextlib import suppress
from itertools import count
from typing import NamedTuple

import pytest

from rainband import StateError
from rainband.cli import main
from tests.chaos.rig import Trial
from tests.support.waiting import pause_all


def empty(rig):
    """No name stays taken, and no listing shows what another folder's tests made."""
    rig.await_whole()
    client = rig.client
    sweeps = [client.find_sweep(info.id) for info in client.sweeps()]
    for sweep in sweeps:
        with suppress(StateError):  # it is over
            sweep.stop()
    pause_all(client)
    for sweep in sweeps:
        sweep.delete()
    for info in client.runs():
        client.run(info.id).delete()
    for model in client.models():
        client.remove_model(model.name)


@pytest.fixture(scope="package")
def shared_rig(standing_rig):
    empty(standing_rig)
    spare = standing_rig.workers[-1]
    standing_rig.client.undrain(spare)
    yield standing_rig
    standing_rig.await_whole()
    standing_rig.client.drain(spare)
    empty(standing_rig)
    standing_rig.notices.clear()  # of the deaths that these tests have caused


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
    trials = []

    def held(batches, pace=0, **spec):
        spec = {"workers": 4, "shards": 1, "deterministic": True, "checkpoint": None} | spec
        params = {"eval_samples": 8, "pace": pace}
        trials.append(Trial(rig, next(folders), "steered.py", batches, params=params, **spec))
        return trials[-1].start()

    yield held
    # A trainer left at its gate would keep its worker from the next test until it is killed.
    for trial in trials:
        trial.open_gate()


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
