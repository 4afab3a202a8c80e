"""SIGTERM reaches every process at once, as when a machine shuts down. It needs no namespaces."""

from contextlib import suppress

import psutil
import pytest

from tests.chaos.rig import MODES, Rig, is_gone
from tests.partitions.trials import conclude
from tests.support.waiting import pause_all, wait_for

pytestmark = pytest.mark.timeout(400)

WORKERS = ["worker-0", "worker-1"]
SYNC_FREQ = 40
"""In diloco, so that many batches are yet to be settled at any time."""


class Machine:
    """The cluster that one test starts again is the one that the next test shuts down."""

    def __init__(self, state):
        self._state = state
        self.start()

    def start(self):
        self.rig = Rig(self._state, WORKERS, ["server-0"], restart=False)

    def shut_down(self, spared):
        """The `spared` services are killed once all others have ended."""
        names = self.rig.cluster.pids.keys() - set(spared)
        processes = [each for name in names for each in self.rig.family(name)]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        try:
            wait_for(lambda: all(map(is_gone, processes)), 120)
        finally:
            self.rig.close()


@pytest.fixture(scope="module")
def shared_machine(tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("state"))
    yield machine
    machine.rig.close()


@pytest.fixture
def machine(shared_machine):
    yield shared_machine
    pause_all(shared_machine.rig.client)


@pytest.mark.parametrize(
    ("mode", "spared"),
    [
        *(pytest.param(mode, [], id=mode) for mode in MODES),
        pytest.param("diloco", ["coordinator"], id="diloco, but not the coordinator"),
    ],
)
def test_only_the_batches_in_hand_are_trained_again(machine, training, mode, spared):
    keys = {"mode.sync_freq": SYNC_FREQ} if mode == "diloco" else {}
    trial = training(machine.rig, mode, workers=len(WORKERS), shards=1, changes=keys)
    try:
        machine.shut_down(spared)
        before = [visit.batch for visit in trial.visits()]
    finally:
        machine.start()

    trial.rig = machine.rig
    trial.start(machine.rig.client.run(trial.run.id))
    wait_for(lambda: any(visit.batch > max(before) for visit in trial.visits()), 120)
    (trial.folder / "hurry").touch()
    trial.finish()
    again = {visit.batch for visit in trial.visits()[len(before) :]}.intersection(before)
    assert len(again) <= len(WORKERS), f"{len(again)} of {len(before)} were trained again"
    conclude(trial)
