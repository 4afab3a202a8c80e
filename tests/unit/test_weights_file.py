"""The coordinator refuses a file of weights only if a worker would."""

import io
import pickle
import warnings
import zipfile

import pytest
import safetensors.torch
import torch
from torch import nn

from rainband.errors import ModelError
from rainband.tensors.weights_file import is_unreadable
from rainband.trainer.model.starting_weights import load_starting_weights

STATE = nn.Linear(4, 2).state_dict()
SAFE = safetensors.torch.save(STATE, {"note": "x"})


class Net(nn.Linear):
    pass


def saved(value, **options):
    torch.save(value, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def repacked():
    with zipfile.ZipFile(io.BytesIO(saved(STATE))) as archive:
        return zipped({name: archive.read(name) for name in reversed(archive.namelist())})


def scripted():
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.trace(nn.Linear(4, 2), torch.ones(4)), buffer := io.BytesIO())
    return buffer.getvalue()


GOOD = {
    "safetensors": lambda: SAFE,
    "state dict": lambda: saved(STATE),
    "old format": lambda: saved(STATE, _use_new_zipfile_serialization=False),
    "protocol 3": lambda: saved(STATE, pickle_protocol=3, _use_new_zipfile_serialization=False),
    "checkpoint": lambda: saved({"_parameters": 1, "_buffers": 2, "model": STATE}),
    "zipped again": repacked,
    "padded": lambda: saved(STATE) + bytes(1_000),
}
BAD = {
    "text": lambda: b"These are my notes.\n",
    "one byte": lambda: b"x",
    "a brace in its place": lambda: b"12345678{}",
    "another header": lambda: (2 + 5).to_bytes(8, "little") + b'{"a":1}',
    "safetensors cut short": lambda: SAFE[:-1],
    "safetensors with more": lambda: SAFE + b"\n",
    "state dict cut short": lambda: saved(STATE)[:-100],
    "another zip": lambda: zipped({"weight.npy": b""}),
    "plain pickle": lambda: pickle.dumps({"weight": [1.0]}),
    "whole model": lambda: saved(Net(4, 2)),
    "TorchScript": scripted,
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", [*GOOD, *BAD])
def test_the_bytes_tell_what_a_worker_would_find(tmp_path, kind):
    (path := tmp_path / "start").write_bytes(data := (GOOD | BAD)[kind]())
    assert is_unreadable(path) == (kind in BAD)
    if kind in GOOD:
        load_starting_weights(nn.Linear(4, 2), data, "start")
    else:
        with pytest.raises(ModelError, match="start is neither"):
            load_starting_weights(nn.Linear(4, 2), data, "start")
