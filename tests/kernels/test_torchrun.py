"""Scripts for torchrun through the Triton kernels and the staging buffers."""

import pytest

import rainband
from tests.torchrun.support import assert_same_weights, ended, returned, submit, told

pytestmark = pytest.mark.timeout(400)


@pytest.fixture(scope="module")
def client():
    with rainband.LocalCluster(workers=2, servers=2) as cluster, cluster.client() as client:
        yield client


@pytest.fixture(scope="module")
def plain_client():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TRITON_INTERPRET", raising=False)
        cluster = rainband.LocalCluster(workers=2, servers=1, gpus_per_worker=0)
    with cluster, cluster.client() as client:
        yield client


def losses(run):
    return [point.values["loss"] for point in run.metrics() if point.kind == "train"]


def test_every_collective(client, device):
    ended(run := submit(client, "collectives.py", 2, shards=2, max_restarts=0))
    assert sum(f"all is as expected on {device}" in line for line in told(run, "output")) == 2


@pytest.mark.parametrize("compression", ["none", "int8", "topk"])
def test_ddp_trains_as_it_does_on_plain_cpus(client, plain_client, device, tmp_path, compression):
    script = "recurrent.py", 2, "--steps", 8
    plain = submit(plain_client, *script, compression=compression)
    run = submit(client, *script, "--device", device, compression=compression, shards=2)
    assert ended(plain).steps == ended(run, timeout=300).steps == 7
    files = returned(run, tmp_path)
    assert_same_weights(files / "weights0.pt", files / "weights1.pt", tolerance=0)
    assert losses(run) == pytest.approx(losses(plain), abs=0.05 if device == "cuda" else 1e-3)
    assert losses(run)[-1] < losses(run)[0]
