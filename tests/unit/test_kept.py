"""Kept state of any size, in files that the safetensors library accepts."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch

from rainband.tensors.flat import read_file, stream_file
from rainband.trainer import packing
from rainband.trainer.model.kept import Kept
from rainband.trainer.packing import decode_state

CPU = torch.device("cpu")


def keeping(state):
    kept = Kept(CPU)
    kept.add("state", state)
    return kept


def through_a_checkpoint(state):
    file = b"".join(stream_file(keeping(state).pack(), {}))
    keeping(loaded := {}).load(safetensors.torch.load(file), {})
    return loaded


def through_a_push(state):
    file = keeping(state).encode()
    safetensors.torch.load(file)
    keeping(loaded := {}).decode(file)
    return loaded


@pytest.mark.long
@pytest.mark.parametrize("through", [through_a_checkpoint, through_a_push])
def test_a_state_that_is_larger_than_any_header_comes_back(through):
    state = {"by_sample": [n / 7 for n in range(1_000)], "text": "x" * 101_000_000}
    assert through(state) == state


@pytest.mark.parametrize("through", [through_a_checkpoint, through_a_push])
def test_very_many_tensors_come_back_and_stay_out_of_the_header(through, monkeypatch):
    monkeypatch.setattr(packing, "_MOST_TENSORS", 2)
    state = {
        "losses": [torch.tensor(n / 3) for n in range(5)],
        "others": [torch.ones(2, 3, dtype=torch.bfloat16).T, torch.zeros(0, 2), torch.tensor(True)],
        "numpy": [np.float32(0.1), np.arange(3)],
    }
    assert len(keeping(state).pack()) == 3
    loaded = through(state)
    torch.testing.assert_close(loaded, state, rtol=0, atol=0)
    assert [type(each) for each in loaded["numpy"]] == [np.float32, np.ndarray]


@pytest.mark.parametrize("size", [10, pytest.param(101_000_000, marks=pytest.mark.long)])
def test_a_state_in_the_header_is_read_as_format_1_wrote_it(size):
    packed = ["dict", [["text", "x" * size], ["count", ["tensor", "kept/0", True]]]]
    tensors, expected = {"kept/0": torch.tensor(3)}, {"text": "x" * size, "count": 3}
    checkpoint = b"".join(stream_file(tensors, {"kept": json.dumps({"state": packed})}))
    keeping(loaded := {}).load(*read_file(checkpoint))
    assert loaded == expected
    pushed = b"".join(stream_file(tensors, {"state": json.dumps(packed)}))
    assert decode_state(pushed, CPU) == expected
