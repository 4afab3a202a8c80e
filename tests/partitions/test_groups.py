"""Two machines, of three workers and of two, on which a run's processes form groups."""

from contextlib import closing
from pathlib import Path
from typing import ClassVar

import pytest

from tests.chaos.network import NetworkCluster, NetworkRig
from tests.chaos.rig import Trial, frozen
from tests.support import normed_loop
from tests.support.waiting import pause_all, wait_for

LARGE, SMALL = ("worker-0", "worker-1", "worker-2"), ("worker-3", "worker-4")


class Machines(NetworkRig):
    class cluster_class(NetworkCluster):  # noqa: N801
        beside: ClassVar = {name: each[0] for each in (LARGE, SMALL) for name in each[1:]}


@pytest.fixture(scope="module")
def machines(namespaces, tmp_path_factory):
    services = {"workers": [*LARGE, *SMALL], "servers": ["server-0", "server-1"]}
    with closing(Machines(tmp_path_factory.mktemp("state"), **services)) as rig:
        yield rig


@pytest.fixture
def rig(machines):
    machines.await_whole()
    yield machines
    pause_all(machines.client)


def normed(rig, folder, steps, batches, **keys):
    keys |= {"batch_size": normed_loop.BATCH_SIZE, "solver": normed_loop.SOLVER}
    return Trial(rig, folder, "normed.py", steps * batches, checkpoint={"interval": 999}, **keys)


def bytes_on_link(rig, worker):
    """Received and sent, by its machine's interface."""
    lines = Path(f"/proc/{rig.process(worker).pid}/net/dev").read_text().splitlines()
    (counters,) = (line.split(":")[1].split() for line in lines if "eth0:" in line)
    return int(counters[0]), int(counters[8])


@pytest.mark.parametrize(("workers", "size", "batches"), [(2, 2, 4), (5, "auto", 5)])
def test_a_link_carries_one_gradient_a_step(rig, tmp_path, workers, size, batches):
    keys = {"workers": workers, "min_workers": workers, "processes_per_worker": size}
    trial = normed(rig, tmp_path / "run", 24, batches, **keys).start()
    trial.advance(3 * batches, trainers=2)
    before = [bytes_on_link(rig, machine[0]) for machine in (LARGE, SMALL)]
    trial.advance(23 * batches, trainers=2)
    for machine, old in zip((LARGE, SMALL), before, strict=True):
        for earlier, now in zip(old, bytes_on_link(rig, machine[0]), strict=True):
            assert 0.9 < (now - earlier) / 20 / normed_loop.MODEL_BYTES < 1.3
    trial.finish()
    normed_loop.assert_equals_plain_pytorch(trial.run, 24, batches)
    assert len({visit.pid for visit in trial.visits()}) == batches


@pytest.mark.parametrize(("workers", "size", "batches"), [(2, 2, 4), (5, "auto", 5)])
def test_it_equals_a_plain_loop_when_a_process_and_a_machine_die(
    rig, tmp_path, workers, size, batches
):
    trial = normed(rig, tmp_path / "run", 30, batches, workers=workers, processes_per_worker=size)
    head = next(name for name in trial.start().advance(4 * batches, trainers=2) if name in LARGE)
    with trial.expecting("notice", "of the group died of signal 9"):
        rig.family(head)[3].kill()
        trial.move_gate(10 * batches)
    wait_for(lambda: len(trial.run.info().workers) == batches)
    trial.advance(16 * batches)
    dying = [process for name in SMALL for process in rig.family(name)]
    old = {name: rig.process(name) for name in SMALL}
    for process in dying:
        process.kill()
    with frozen([rig.successor(name, process) for name, process in old.items()]):
        trial.finish()
    normed_loop.assert_equals_plain_pytorch(trial.run, 30, batches)
