"""Every mode through the Triton kernels and the staging buffers, against plain CPU workers."""

import subprocess
import sys

import pytest
import torch

import rainband
from tests.support.commands import write_model
from tests.support.waiting import wait_for

SIDES = [{"type": "synchronous", "optimizer_on": side} for side in ("servers", "workers")]
DILOCO = {"type": "diloco", "sync_freq": 3, "fragments": 1, "delay": 1}
"""More fragments would be cut differently on one shard and on two."""
MODES = [*SIDES, "downpour", "elastic", "averaging", DILOCO]
MODEL = """
import sys

def build_model():
    return nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Tanh(), nn.Linear(64, 2))

def compute_metrics(model, batch):
    return {
        "accuracy": (model(batch[0]).argmax(1) == batch[1]).float().mean(),
        "fused": "rainband.trainer.device.kernels.fused" in sys.modules,
        "on_gpu": batch[0].is_cuda,
    }
"""


@pytest.fixture(scope="module")
def accelerated():
    with rainband.LocalCluster(workers=1, servers=2) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def plain():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TRITON_INTERPRET", raising=False)
        cluster = rainband.LocalCluster(workers=1, servers=1, gpus_per_worker=0)
    with cluster:
        yield cluster


@pytest.fixture
def train_on(tmp_path):
    def train_on(cluster, changes="", **keys):
        solver = {"type": "sgd", "lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}
        keys = {"workers": 2, "batch_size": 8, "epochs": 2, "solver": solver} | keys
        spec = rainband.RunSpec(model=write_model(tmp_path, MODEL + changes), **keys)
        with cluster.client() as client:
            result = client.submit(spec).wait(timeout=110)
            return result, result.state_dict() if result.state == "completed" else None

    return train_on


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize(
    "way",
    [{}, {"transport": "grpc"}, {"compression": "bf16"}, {"compression": "int8"}],
    ids=["shared", "grpc", "bf16", "int8"],
)
def test_it_trains_the_model_that_pytorchs_versions_do(
    train_on, accelerated, plain, device, mode, way
):
    result, weights = train_on(accelerated, mode=mode, shards=2, **way)
    reference, expected = train_on(plain, mode=mode, **way)
    assert result.state == "completed", result.failure
    assert (result.eval["fused"], result.eval["on_gpu"]) == (1, device == "cuda")
    assert (reference.eval["fused"], reference.eval["on_gpu"]) == (0, 0)
    torch.testing.assert_close(
        weights, expected, rtol=0, atol=2e-3 if "compression" in way else 1e-5
    )


@pytest.mark.parametrize(("mode", "codec"), [("downpour", "int4"), ("elastic", "topk")])
def test_it_learns_through_the_smallest_codecs(train_on, accelerated, mode, codec):
    """On a GPU, a last bit can change a coarse level or a choice, so weights are not compared."""
    keys = {"topk_fraction": 0.05} if codec == "topk" else {}
    result, _ = train_on(accelerated, mode=mode, compression=codec, epochs=6, **keys)
    assert result.eval["fused"] == 1
    assert result.eval["accuracy"] > 0.85


def test_a_nan_is_caught_on_the_device(train_on, accelerated):
    poison = """
calls = iter(range(100))
def compute_loss(model, batch):
    loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
    return loss * float("nan") if next(calls) == 4 else loss, batch[1].new_tensor(8)
"""
    result, weights = train_on(accelerated, poison, mode="downpour", compression="int8")
    assert result.skipped == 1
    assert all(tensor.isfinite().all() for tensor in weights.values())


def test_it_serves_one_run_together_with_a_cpu_worker(
    train_on, accelerated, plain, monkeypatch, tmp_path
):
    # The other worker starts only when the CPU has stopped for good, so both must have a part.
    in_turn = f"""
import os, time
calls, STOPPED = iter(range(1000)), {str(tmp_path / "stopped")!r}
def compute_loss(model, batch):
    is_cpu = "rainband.trainer.device.kernels.fused" not in sys.modules
    if is_cpu and next(calls) == 5:
        os.mkdir(STOPPED)
    while os.path.exists(STOPPED) == is_cpu:
        time.sleep(0.01)
    return nn.functional.cross_entropy(model(batch[0]), batch[1])
"""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("RAINBAND_TOKEN", accelerated.token)
    flags = ["--coordinator", accelerated.address, "--device", "cpu", "--name", "cpu", "--tethered"]
    command = [sys.executable, "-m", "rainband_worker", *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE), accelerated.client() as client:
        wait_for(lambda: "cpu" in [node.name for node in client.nodes()])
        result, weights = train_on(accelerated, in_turn, min_workers=2)
    assert (result.state, (tmp_path / "stopped").exists()) == ("completed", True)
    torch.testing.assert_close(weights, train_on(plain)[1], rtol=0, atol=1e-5)


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("keys", [{"precision": "bf16"}, {"compile": True}, {"solver": "adamw"}])
@pytest.mark.parametrize("mode", ["synchronous", "averaging"])
def test_it_learns_on_a_gpu(train_on, accelerated, mode, keys):
    result, _ = train_on(accelerated, mode=mode, epochs=30, gpus_per_worker=1, **keys)
    assert result.state == "completed", result.failure
    assert result.eval["accuracy"] > 0.85


@pytest.mark.usefixtures("gpu")
def test_running_out_of_gpu_memory_says_what_to_do(train_on, accelerated):
    greedy = "def compute_loss(model, batch): return batch[0].new_empty(2**42)"
    result, _ = train_on(accelerated, greedy)
    assert "cuda:0 ran out of memory" in result.failure.message
