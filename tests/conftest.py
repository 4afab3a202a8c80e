import gc
import os
from contextlib import closing
from pathlib import Path

import grpc
import pytest

import rainband
from tests.chaos.rig import Rig
from tests.support.transport import TRANSPORT
from tests.support.waiting import pause_all

SIMULATIONS = Path(__file__).with_name("simulation")
SECOND_CLUSTER = {
    *("test_awkward_models", "test_idioms", "test_like_a_script", "test_losses"),
    *("test_model_errors", "test_optimizer_on_workers", "test_own_loop", "test_sparse"),
}
"""Chosen so that the two processes of `make test` end at about the same time."""


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run tests/kernels on a GPU")


def pytest_configure():
    # A trainer that has the machine to itself gets every CPU, and its idle OpenMP threads would
    # spin on those that the servers and the test need. OpenMP reads this when torch is imported.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    # Unit tests fork as a trainer does, and gRPC's fork handlers abort one child in a hundred
    # while a cluster's channel is open. gRPC reads this once; what the tests start must not get it.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRPC_ENABLE_FORK_SUPPORT", "0")
        grpc.insecure_channel("127.0.0.1:0").close()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Hides what the test files import from the garbage collector, which would keep walking it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """The tests of a shared cluster mostly wait, so `make test` runs two, and the rest beside."""
    for item in (item for item in items if item.path.is_relative_to(SIMULATIONS)):
        item.add_marker(pytest.mark.long)
    for item in items if config.pluginmanager.hasplugin("xdist") else ():
        group = item.path.stem
        if "standing_rig" in item.fixturenames:
            group = "second-cluster" if group in SECOND_CLUSTER else "shared-cluster"
        elif "team" in item.fixturenames:
            group = "access"
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session", autouse=True)
def private_environment(request, tmp_path_factory):
    """No test reads the developer's token, reaches their cluster, or takes their GPU unasked."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.config.getoption("--gpu"):
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        for name in [name for name in os.environ if name.startswith("RAINBAND_")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def weights_folder(tmp_path_factory):
    """The shared coordinator's --weights-dir."""
    return tmp_path_factory.mktemp("weights_folder")


@pytest.fixture(scope="session")
def standing_rig(weights_folder):
    """Every worker and server imports torch, so tests/e2e and tests/team share one set of them.

    The last of the four workers is drained, except while tests/team has the cluster.
    """
    workers, servers = [f"worker-{n}" for n in range(4)], ["server-0", "server-1"]
    with closing(Rig(None, workers, servers, weights_dir=weights_folder, http_port=0)) as rig:
        rig.client.drain(workers[-1])
        yield rig


@pytest.fixture(scope="session")
def cluster(standing_rig):
    """Three workers that take work and two servers, for every test that kills none of them."""
    return standing_rig.cluster


@pytest.fixture
def client(request, cluster):
    with cluster.client() as client:
        yield client
        pause_all(client)
    if "standing_rig" in request.fixturenames:  # a folder may have a cluster of its own
        notices = request.getfixturevalue("standing_rig").notices
        deaths, notices[:] = notices[:], []
        assert not deaths


@pytest.fixture
def train(client):
    """`train(model_file, **spec)` runs to completion on the shared cluster, and gives the run.

    All of the run's workers take part from the first step.
    """

    def train(model, **spec):
        spec.setdefault("transport", TRANSPORT)
        spec.setdefault("min_workers", spec.get("workers", 1))
        run = client.submit(rainband.RunSpec(model=model, **spec))
        result = run.wait(timeout=90)
        assert result.state == "completed", result.failure
        return run

    return train
