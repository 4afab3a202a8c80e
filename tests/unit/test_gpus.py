from collections import UserDict, namedtuple

import pytest
import torch

from rainband import SpecError
from rainband.node import gpus
from rainband.trainer.device.device import map_batch
from tests.support import nvidia_smi


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """`machine(listing)` has an `nvidia-smi`, and a driver that counts one GPU, as under MIG."""

    def machine(listing, counted=1):
        nvidia_smi.install(tmp_path, listing)
        monkeypatch.setattr(gpus, "_ask_driver", lambda: (counted, "the driver sees none"))

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    gpus._uuids_under_mig.cache_clear()
    yield machine
    gpus._uuids_under_mig.cache_clear()


def seen_by_each_worker():
    devices, warning = gpus.spread_over_gpus(gpus.find_gpus()[0], 1)
    assert warning is None
    return [gpus.only_this_gpu(device)["CUDA_VISIBLE_DEVICES"] for device in devices]


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(gpus, "find_gpus", lambda: (2, ""))


@pytest.mark.usefixtures("two_gpus")
def test_devices_are_chosen_from_those_there_are():
    chosen = [gpus.choose_device(wanted) for wanted in ("auto", "CPU", "cuda", "cuda:1")]
    assert chosen == ["cuda:0", "cpu", "cuda:0", "cuda:1"]
    with pytest.raises(SpecError, match="the last GPU here is cuda:1"):
        gpus.choose_device("cuda:2")
    with pytest.raises(SpecError, match="must be auto, cpu or cuda:N"):
        gpus.choose_device("gpu")


@pytest.mark.usefixtures("two_gpus")
def test_workers_are_spread_and_warned_of_sharing():
    assert gpus.spread_over_gpus(2, None) == (["cuda:0", "cuda:1"], None)
    assert gpus.spread_over_gpus(2, 0) == (["cpu", "cpu"], None)
    devices, warning = gpus.spread_over_gpus(3, 1)
    assert devices == ["cuda:0", "cuda:1", "cuda:0"]
    assert warning.startswith("3 workers share 2 GPUs")


@pytest.mark.usefixtures("two_gpus")
@pytest.mark.parametrize("size", [2, "auto"])
def test_groups_of_gpus_share_none(size):
    assert gpus.spread_over_gpus(2, size) == (["cuda:0", "cuda:1"], None)
    with pytest.raises(SpecError, match="4 processes need a GPU each, and this machine has 2"):
        gpus.spread_over_gpus(4, size)


def test_a_gpu_is_numbered_among_the_visible_ones(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4, GPU-abc")
    assert gpus.only_this_gpu("cuda:1") == {"CUDA_VISIBLE_DEVICES": "GPU-abc"}


def test_a_cpu_worker_sees_no_gpu():
    assert gpus.only_this_gpu("cpu") == {"CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (None, ["MIG-a1", "MIG-a2", "GPU-bb", "MIG-d1"]),
        ("0", ["MIG-a1", "MIG-a2"]),
        ("3, 1", ["MIG-d1", "GPU-bb"]),
        ("2,3", ["MIG-d1"]),
        ("GPU-a", ["MIG-a1", "MIG-a2"]),
        ("MIG-d1,MIG-a2", ["MIG-d1", "MIG-a2"]),
        ("MIG-a2,0", ["MIG-a2", "MIG-a1"]),
        ("1,-1,0", ["GPU-bb"]),
        ("1,MIG-a,3", ["GPU-bb"]),
    ],
)
def test_each_visible_mig_instance_is_a_gpu(machine, monkeypatch, visible, expected):
    machine(nvidia_smi.MIXED)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert seen_by_each_worker() == expected
    with pytest.raises(SpecError, match=f"the last GPU here is cuda:{len(expected) - 1}"):
        gpus.choose_device(f"cuda:{len(expected)}")


def test_instances_may_be_named_after_their_gpu(machine, monkeypatch):
    machine(nvidia_smi.NAMED_AFTER_THE_GPU)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-GPU-aa/1/1,MIG-GPU-aa/1/0")
    assert seen_by_each_worker() == ["MIG-GPU-aa/1/1", "MIG-GPU-aa/1/0"]


@pytest.mark.parametrize("listing", [nvidia_smi.WHOLE, "No devices found.", None])
def test_without_instances_or_nvidia_smi_the_driver_counts(machine, tmp_path, listing):
    machine(listing or "", counted=2)
    if listing is None:
        (tmp_path / "nvidia-smi").unlink()
    assert seen_by_each_worker() == ["0", "1"]


def test_instances_that_the_driver_cannot_use_do_not_count(machine):
    machine(nvidia_smi.MIXED, counted=0)
    assert gpus.choose_device("auto") == "cpu"


def test_a_batch_moves_with_its_structure():
    class Graph:
        def to(self, device): ...

    pair = namedtuple("Pair", "a b")
    batch = UserDict(x=[torch.ones(1), ("text", 3)], y=pair(torch.ones(1), Graph()))
    moved = map_batch(batch, lambda tensor: "tensor", lambda other: "other")
    assert moved == UserDict(x=["tensor", ("text", 3)], y=pair("tensor", "other"))
    assert (type(moved), type(moved["y"]), type(batch["x"][0])) == (UserDict, pair, torch.Tensor)
