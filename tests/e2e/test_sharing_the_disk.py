"""Runs on a coordinator whose disk has 48 MB."""

import contextlib
import hashlib
import os

import numpy as np
import pytest
import safetensors.numpy

import rainband
from rainband.node.run_files import RunFiles
from rainband.rpc.address import Address
from rainband.security import Security
from tests.support.by_hand import Services
from tests.support.commands import write_model
from tests.support.damage import SmallDisk
from tests.support.raw import RawRun

pytestmark = pytest.mark.long

TOKEN = "secret"
MEGABYTE = 1 << 18
"""Of float32 weights."""


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    with Services(tmp_path_factory.mktemp("disk"), RAINBAND_TOKEN=TOKEN) as services:
        disk = SmallDisk(services)
        services.start("ps", "--coordinator", disk.address)
        yield disk


@pytest.fixture
def client(disk):
    with rainband.Client(disk.address, token=TOKEN) as client:
        yield client
        for info in client.runs():
            run = client.run(info.id)
            if info.is_active:
                run.stop()
                run.wait(timeout=60)
            run.delete()


@pytest.fixture
def other(disk, client):
    """A run with checkpoints of 4 MB, which must be able to go on whatever the test has stored."""
    with RawRun(disk.address, TOKEN, elements=4 * MEGABYTE, checkpoint={"interval": 1}) as raw:
        session = raw.session()
        save(raw, session, 1)
        yield raw
        for step in (2, 3, 4):
            save(raw, session, step)
        put(disk, raw, "log.txt", b"its own files still fit")
        assert raw.run.state_dict()["w"].unique().tolist() == [4]


def save(raw, session, step):
    session.push()
    saved = (event.step for event in raw.run.watch(timeout=60) if event.kind == "checkpoint")
    assert step in saved, raw.run.info().failure


def put(disk, raw, name, data):
    remote = RunFiles(lambda: Address.parse(disk.address), Security(TOKEN), raw.run.id, bool)
    with contextlib.closing(remote):
        pieces = [data, hashlib.sha256(data).hexdigest()]
        remote.put_returned(name, len(data), {"lead": 1}, lambda: pieces)


def until_refused(store):
    with pytest.raises(rainband.LimitError, match="No space left"):
        list(map(store, range(100)))


def test_the_run_whose_files_fill_the_disk_is_saved_and_fails_alone(disk, other):
    with RawRun(disk.address, TOKEN) as greedy:
        session = greedy.session()
        session.push()
        session.push()
        until_refused(lambda number: put(disk, greedy, f"{number}.bin", os.urandom(1 << 20)))
        result = greedy.settle()
        assert result.state == "failed"
        assert result.failure.message.startswith("cannot store run.files/")
        assert greedy.run.state_dict()["w"].unique().tolist() == [2]


def test_so_does_the_run_whose_output_fills_it(disk, other):
    with RawRun(disk.address, TOKEN) as greedy:
        greedy.session().push()
        while greedy.run.info().is_active:
            greedy.seats[0].print(["x" * 4_000] * 100)
        assert greedy.settle().failure.message.startswith("cannot store its metrics and output")
        assert greedy.run.state_dict()["w"].unique().tolist() == [1]
        assert sum("output are lost" in event.text for event in greedy.run.logs()) == 1


def test_starting_weights_are_refused_before_they_fill_it(client, other, tmp_path):
    weights = tmp_path / "weights.safetensors"
    safetensors.numpy.save_file({"w": np.zeros(MEGABYTE, np.float32)}, weights)
    model = write_model(tmp_path)
    until_refused(lambda _: client.submit(model, weights=str(weights), requires="torch<2"))


def test_a_run_that_keeps_every_checkpoint_gives_up_its_older_ones(disk, other):
    keeping = {"interval": 1, "keep": 1_000}
    with RawRun(disk.address, TOKEN, elements=3 * MEGABYTE, checkpoint=keeping) as greedy:
        session = greedy.session()
        for step in range(1, 14):
            save(greedy, session, step)
        assert any("older checkpoints make way" in event.text for event in greedy.run.logs())


def test_a_later_run_that_is_too_large_fails_and_the_earlier_goes_on(disk, other):
    with RawRun(disk.address, TOKEN, elements=15 * MEGABYTE) as large:
        large.session().push()
        large.run.pause()
        assert "kept for checkpoints of earlier runs" in large.settle().failure.message
