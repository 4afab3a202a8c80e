from contextlib import closing
from itertools import count

import pytest

from tests.chaos.rig import CountingTrial, Rig, Trial
from tests.support.waiting import pause_all


@pytest.fixture(scope="package")
def shared_rig():
    with closing(Rig()) as rig:
        yield rig


@pytest.fixture
def rig(shared_rig):
    """The cluster, with every service attached and no run left over from another test."""
    shared_rig.await_whole()
    shared_rig.notices.clear()
    yield shared_rig
    pause_all(shared_rig.client)
    for node in (node for node in shared_rig.client.nodes() if node.drained):
        shared_rig.client.undrain(node.id)


@pytest.fixture
def folders(tmp_path):
    return (tmp_path / f"trial-{number}" for number in count())


@pytest.fixture
def counting(rig, folders):
    """`counting(mode, batches, **spec)` prepares a run of the model that counts its samples."""
    return lambda mode, batches, **spec: CountingTrial(rig, next(folders), mode, batches, **spec)


@pytest.fixture
def classifying(rig, folders):
    """`classifying(batches, **spec)` prepares a run of the classifier."""
    return lambda batches, **spec: Trial(rig, next(folders), "steered.py", batches, **spec)
