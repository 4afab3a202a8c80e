"""Groups through the staging buffers. With a GPU, their processes share it and sum by NCCL."""

import pytest

import rainband
from tests.support import normed_loop
from tests.support.reference import MODELS
from tests.torchrun.support import assert_same_weights, ended, returned, submit

pytestmark = pytest.mark.timeout(400)


@pytest.fixture(scope="module")
def client():
    with rainband.LocalCluster(workers=4, servers=1) as cluster, cluster.client() as client:
        yield client


def train(client, batches, **keys):
    keys |= {"batch_size": normed_loop.BATCH_SIZE, "solver": normed_loop.SOLVER, "shuffle": False}
    params = {"samples": 3 * batches * normed_loop.BATCH_SIZE}
    spec = rainband.RunSpec(model=MODELS / "normed.py", params=params, **keys)
    result = (run := client.submit(spec)).wait(timeout=300)
    assert result.state == "completed", result.failure
    return run


@pytest.mark.parametrize("groups", [1, 2])
def test_they_equal_a_plain_loop(client, device, groups):
    run = train(client, 2 * groups, workers=groups, min_workers=groups, processes_per_worker=2)
    normed_loop.assert_equals_plain_pytorch(run, 3, 2 * groups)


def test_one_is_a_replica(client, device):
    run = train(client, 2, processes_per_worker=2, mode={"type": "averaging", "sync_freq": 1})
    normed_loop.assert_equals_plain_pytorch(run, 3, 2)


@pytest.mark.slow
def test_two_are_torchruns_nodes(client, device, tmp_path):
    args = "--steps", 4, "--device", device
    nodes = submit(client, "recurrent.py", 2, *args, processes_per_worker=2, max_restarts=0)
    ended(nodes, timeout=300)
    ended(ranks := submit(client, "recurrent.py", 4, *args), timeout=300)
    ours, theirs = returned(nodes, tmp_path / "nodes"), returned(ranks, tmp_path / "ranks")
    assert_same_weights(ours / "weights3.pt", theirs / "weights3.pt", tolerance=1e-4)
