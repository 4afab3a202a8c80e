from contextlib import closing

import pytest

from tests.chaos.network import NEEDS, NetworkRig, can_cut
from tests.partitions.trials import begin, new_trial
from tests.support.waiting import pause_all


@pytest.fixture(scope="session")
def namespaces():
    if not can_cut():
        pytest.skip(f"network namespaces need {NEEDS}")


@pytest.fixture(scope="package")
def shared_rig(namespaces, tmp_path_factory):
    with closing(NetworkRig(tmp_path_factory.mktemp("state"))) as rig:
        yield rig


@pytest.fixture
def rig(shared_rig):
    """Three workers and three servers, all attached, and no run left over from another test."""
    print(f"the services' logs are in {shared_rig.cluster.logs}")
    shared_rig.await_whole()
    shared_rig.notices.clear()
    yield shared_rig
    pause_all(shared_rig.client)
    assert not shared_rig.notices  # no service has died


@pytest.fixture
def training(tmp_path):
    """`training(rig, kind, **spec)` gives a run that is under way. A failure shows its events."""
    trials = []

    def training(rig, kind, **spec):
        trials.append(new_trial(rig, tmp_path / f"trial-{len(trials)}", kind, **spec))
        return begin(trials[-1])

    yield training
    for trial in trials:
        print(trial.story())
