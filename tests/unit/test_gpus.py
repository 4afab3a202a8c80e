from collections import UserDict, namedtuple

import pytest
import torch

from rainband import SpecError
from rainband.node import gpus
from rainband_worker.device.device import map_batch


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


def test_a_gpu_is_numbered_among_the_visible_ones(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4, GPU-abc")
    assert gpus.only_this_gpu("cuda:1") == {"CUDA_VISIBLE_DEVICES": "GPU-abc"}


def test_a_batch_moves_with_its_structure():
    class Graph:
        def to(self, device): ...

    pair = namedtuple("Pair", "a b")
    batch = UserDict(x=[torch.ones(1), ("text", 3)], y=pair(torch.ones(1), Graph()))
    moved = map_batch(batch, lambda tensor: "tensor", lambda other: "other")
    assert moved == UserDict(x=["tensor", ("text", 3)], y=pair("tensor", "other"))
    assert (type(moved), type(moved["y"]), type(batch["x"][0])) == (UserDict, pair, torch.Tensor)
