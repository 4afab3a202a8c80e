"""Workers with the same data give the same fingerprint, and taking one disturbs nothing."""

import os
import random
import socket
import time
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import psutil
import pytest
import torch

from rainband import RunSpec
from rainband.trainer.data import data_view as module
from rainband.trainer.data.batches import Batches
from rainband.trainer.data.data_view import Sampling, fingerprint
from tests.support.model_files import open_model
from tests.support.waiting import wait_for

TOLERANCE = 0.03
"""The coordinator's."""

MODEL = """
class Samples:
    def __len__(self): return 1000
    def __getitem__(self, index): return self.read(index)
def train_data(): return train_data.samples
train_data.samples = Samples()
"""


def alike(one, other):
    return len(one) == len(other) and np.allclose(one, other, rtol=0, atol=TOLERANCE)


@pytest.fixture
def batches_of(tmp_path, monkeypatch):
    """Of a training set whose samples come from this function, and 64 held-out samples."""
    monkeypatch.setattr(module, "READ_SECONDS", 60)

    def batches_of(read):
        file = open_model(tmp_path, MODEL)
        file.required("train_data")().read = read
        return Batches(file, RunSpec(model="model.py"))

    return batches_of


@pytest.fixture
def print_of(batches_of):
    return lambda read: list(Sampling(batches_of(read)).views()[0].statistics)


def images(seed):
    return torch.rand(1000, 3, 8, 8, generator=torch.Generator().manual_seed(seed))


def test_the_same_data_agrees_and_other_data_of_that_length_does_not(batches_of, print_of):
    train, held_out = Sampling(batches_of(images(0).__getitem__)).views()
    assert (train.samples, held_out.samples) == (1000, 64)
    assert held_out.statistics
    assert print_of(images(0).__getitem__) == list(train.statistics)
    for other in (images(1), images(0).flip(0), images(0) * 255):
        assert not alike(print_of(other.__getitem__), train.statistics)


def test_rounding_makes_no_difference_and_other_labels_do():
    pixels, labels = (images(0)[:8] * 255).round(), torch.arange(8)
    decoded_elsewhere = pixels + (images(1)[:8] < 0.1)
    assert alike(fingerprint([pixels, labels]), fingerprint([decoded_elsewhere, labels]))
    assert not alike(fingerprint([pixels, labels]), fingerprint([pixels, labels.roll(1)]))


def test_hardly_any_two_random_batches_agree():
    prints = np.array([fingerprint(batch) for batch in images(0).split(8)])
    agree = (abs(prints[:, None] - prints).max(axis=2) <= TOLERANCE).sum()
    assert agree == len(prints)  # each with itself


@dataclass
class Pair:
    left: object
    right: object = None


KINDS = {
    "list": lambda v: v,
    "dict": lambda v: {1: None, "values": v, (): object()},
    "dataclass": Pair,
    "text": lambda v: "".join(chr(0xDC80 + x) if x == 2 else chr(65 + x) for x in v),
    "bytes": bytes,
    "reversed big-endian array": lambda v: np.array(v, ">i4")[::-1],
    "array of text": lambda v: np.array(v).astype(str),
    "ragged array": lambda v: np.array([v, [0]], dtype=object),
    "beside odd scalars": lambda v: [2**200, Decimal(1), np.datetime64("2020"), np.float16(v[0])],
    "bool": lambda v: torch.tensor(v) > 4,
    "bfloat16": lambda v: torch.tensor(v).bfloat16().requires_grad_(),
    "complex": lambda v: (torch.tensor(v) * 1j).conj(),
    "huge": lambda v: np.sign(np.array(v) - 4) * 1e308,
    "not finite": lambda v: torch.tensor([*v, torch.nan, torch.inf]),
    "beside an empty one": lambda v: [torch.empty(0, 3), b"", v],
    "sparse": lambda v: torch.sparse_coo_tensor([v], v, [10**15], check_invariants=True),
    "nested": lambda v: torch.nested.nested_tensor([v, v[:2]]),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_samples_of_any_kind(make):
    one, again, other = (fingerprint(make(v)) for v in ([1, 5, 2, 7], [1, 5, 2, 7], [9, 0, 8, 3]))
    assert np.isfinite(np.float32(one)).all()
    assert one == again
    assert not alike(one, other)


def test_where_a_machine_keeps_the_data_does_not_count():
    assert fingerprint(["/mnt/a/1.png", 3]) == fingerprint(["/data/1.png", 3]) != []


def test_randomness_that_follows_the_seeds_agrees_and_any_other_gives_no_print(print_of):
    def augmented(index):
        return torch.rand(4) + np.random.rand() + random.random()

    assert print_of(augmented) == print_of(augmented) != []
    unseeded = np.random.default_rng()
    assert print_of(lambda index: unseeded.random(4)) == []
    assert print_of(lambda index: np.random.default_rng().random(4)) == []


def test_the_dataset_and_the_generators_stay_as_they_were(batches_of, capfd):
    seen = []

    def read(index):
        seen.append(index)
        os.write(1, b"reading\n")
        return torch.rand(1)

    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    batches = batches_of(read)
    before = states()
    assert Sampling(batches).views()[0].statistics
    assert (seen, states(), capfd.readouterr().out) == ([], before, "")


def test_an_open_file_keeps_its_place_and_a_log_gets_no_lines(print_of, tmp_path):
    content = random.Random(0).randbytes(100_000)
    (tmp_path / "data").write_bytes(content)
    with (tmp_path / "data").open("rb") as file, (tmp_path / "log").open("wb", 0) as log:

        def read(index):
            log.write(b"read\n")
            file.seek(index * 100)
            return torch.tensor(list(file.read(100)))

        header = file.read(10)
        assert print_of(read)
        assert header + file.read() == content
    assert (tmp_path / "log").read_bytes() == b""


def test_a_connection_is_neither_written_nor_read(print_of):
    ours, server = socket.socketpair()
    with ours, server:
        server.sendall(b"for the trainer")
        assert print_of(lambda index: ours.send(b"?") + len(ours.recv(1))) == []
        ours.sendall(b"first")
        assert (server.recv(100), ours.recv(100)) == (b"first", b"for the trainer")


@pytest.mark.parametrize("read", [lambda index: 1 / 0, lambda index: os._exit(3)])
def test_a_sample_that_raises_or_crashes_costs_no_wait(batches_of, read):
    began = time.monotonic()
    train, held_out = Sampling(batches_of(read)).views()
    assert (train.samples, held_out.samples, list(train.statistics)) == (1000, 64, [])
    assert time.monotonic() - began < module.READ_SECONDS / 2


def test_a_reader_that_hangs_is_given_up_and_killed(batches_of, monkeypatch):
    monkeypatch.setattr(module, "READ_SECONDS", 0.1)
    before = set(psutil.Process().children())
    sampling = Sampling(batches_of(lambda index: time.sleep(600)))
    [reader] = set(psutil.Process().children()) - before
    assert [list(view.statistics) for view in sampling.views()] == [[], []]
    wait_for(lambda: not reader.is_running())
