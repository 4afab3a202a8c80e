"""Files for torchrun, on machines of their own with TLS, that lose a rank, a server or a link.

Those with frameworks are slow, and run with `make test-partitions ARGS="-m slow"`.
"""

import time
from contextlib import closing

import pytest

from tests.chaos.network import NETWORK_SPEC, NetworkCluster, NetworkRig
from tests.support.waiting import pause_all, wait_for
from tests.torchrun.support import (
    Gate,
    assert_same_weights,
    ended,
    reference,
    returned,
    submit,
    told,
)

pytestmark = pytest.mark.timeout(600)
PATIENCE = 200
FRAMEWORKS = {
    "accelerate": "state/step_010",
    "trainer": "out/checkpoint-10",
    "lightning": "checkpoints/last.ckpt",
}
"""With a snapshot that each has made by step 14."""


class ClusterWithTls(NetworkCluster):
    has_tls = True


class RigWithTls(NetworkRig):
    cluster_class = ClusterWithTls


@pytest.fixture(scope="module")
def shared_rig(namespaces, tmp_path_factory):
    with closing(RigWithTls(tmp_path_factory.mktemp("state"))) as rig:
        yield rig


class Trial:
    """A run of two ranks, which takes no step until it is told to."""

    def __init__(self, rig, folder, script):
        self._folder, self._script, self.gate = folder, script, Gate(folder / "gate")
        self.run = submit(rig.client, script, 2, "--gate", self.gate.path, shards=2, **NETWORK_SPEC)

    def wait(self, condition):
        def holds():
            info = self.run.info()
            assert info.is_active, info.failure
            return condition(info) and info

        return wait_for(holds, PATIENCE, interval=0.1)

    def go_to(self, step):
        self.gate.move(step)
        return self.wait(lambda info: info.steps >= step - 1)  # a scaler skips one

    def has_stored(self, name):
        return (returned(self.run, self._folder / "so_far") / name).exists()

    def resumptions(self):
        return [line for line in told(self.run, "output") if "resuming at step" in line]

    def conclude(self):
        self.gate.move(10**9)
        ended(self.run, timeout=PATIENCE)
        ours, theirs = returned(self.run, self._folder), reference(self._script, 2)
        for weights in theirs.glob("*.pt"):
            assert_same_weights(ours / weights.name, weights)
        assert {p.name for p in ours.rglob("*.ckpt")} == {p.name for p in theirs.rglob("*.ckpt")}


@pytest.fixture
def begin(shared_rig, tmp_path):
    shared_rig.await_whole()
    yield lambda script: Trial(shared_rig, tmp_path, script)
    pause_all(shared_rig.client)


@pytest.mark.parametrize(
    ("file", "snapshot"),
    [
        pytest.param("recurrent.py", "snapshot/shared.pt", id="ddp"),
        *(
            pytest.param(f"with_{name}.py", snapshot, id=name, marks=pytest.mark.slow)
            for name, snapshot in FRAMEWORKS.items()
        ),
    ],
)
def test_torchruns_weights_with_a_server_and_a_rank_killed(shared_rig, begin, file, snapshot):
    trial = begin(file)
    server = trial.go_to(3).servers[0]
    trial.gate.move(8)
    shared_rig.end(server)
    info = trial.go_to(14)
    trial.wait(lambda _: trial.has_stored(snapshot))
    assert not trial.resumptions()
    shared_rig.end(info.workers[0])
    trial.wait(lambda _: len(trial.resumptions()) == 2)
    trial.conclude()
    notices = told(trial.run, "notice")
    assert any(f"{server} was lost" in text for text in notices)
    assert sum("starting all ranks again" in text for text in notices) == 1
    assert any("continuing from the script's own files" in text for text in notices)


@pytest.mark.parametrize("is_total", [False, True], ids=["one link", "all links"])
def test_a_cut_repeats_a_collective_with_no_restart(shared_rig, begin, is_total):
    trial = begin("recurrent.py")
    info, everyone = trial.go_to(5), shared_rig.hosts
    sides = (everyone, everyone) if is_total else (info.workers[1:], shared_rig.servers)
    with shared_rig.cut(*sides):
        trial.gate.move(25)
        time.sleep(8)  # longer than it takes to be given up for dead
        assert trial.run.info().steps <= 5
    trial.conclude()
    assert not trial.resumptions()
    assert not any("again" in text for text in told(trial.run, "notice"))
