"""`Files` on a real S3 server."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import rainband
from rainband.data import Files
from rainband.errors import DataError
from rainband.trainer.randomness.seeds import derive
from tests.support.shards import KINDS, inputs_of, keys_of, write_shards

SIZES = [7, 12, 1, 9, 12, 5, 12, 14]
MODEL = """
import os, torch, rainband

def build_model():
    model = torch.nn.Linear(3, 2)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    return model

def train_data(params):
    os.environ.update(params["variables"])
    return rainband.data.Files(params["url"], params["keys"], window=2)

eval_data = train_data

def compute_loss(model, batch):
    return torch.nn.functional.cross_entropy(model(batch[0]), batch[1] % 2)
"""


@pytest.fixture
def upload(s3, folder, tmp_path):
    def upload(kind, sizes, **arguments):
        write_shards(tmp_path / "shards", kind, sizes, **arguments)
        for path in (tmp_path / "shards").iterdir():
            s3.store.pipe_file(f"{folder}/{path.name}", path.read_bytes())
        return f"{folder}/*.{kind}"

    return upload


@pytest.fixture(scope="module")
def cluster():
    with rainband.LocalCluster(workers=2) as cluster:
        yield cluster


@pytest.mark.parametrize("kind", KINDS)
def test_a_bucket_gives_the_samples_in_order(upload, folder, kind):
    listed = [f"{folder}/{number:03}.{kind}" for number in range(8)]
    for source in (upload(kind, SIZES), listed, f"{folder}/{{000..007}}.{kind}"):
        samples = list(Files(source, keys_of(kind)))
        assert [int(y) for _, y in samples] == list(range(72))
        assert torch.equal(torch.stack([x for x, _ in samples]), inputs_of(torch.arange(72)))


def test_counts_are_read_from_beside_the_shards(s3, upload, folder):
    pattern = upload("tar", [2, 3])
    s3.store.pipe_file(f"{folder}/sizes.json", b'{"000.tar": 2, "001.tar": 30}')
    assert len(Files(pattern, keys_of("tar"))) == 32


def test_a_file_that_is_replaced_or_removed_is_named(s3, upload, folder):
    data = Files(upload("safetensors", [2, 2]))
    upload("safetensors", [2], first=9)
    s3.store.rm_file(f"{folder}/001.safetensors")
    with pytest.raises(DataError, match=r"000\.safetensors has changed since the run began"):
        data[0]
    with pytest.raises(DataError, match=r"001\.safetensors: it does not exist"):
        data[2]


def test_a_wrong_key_gets_nothing_from_the_cache(upload, folder):
    pattern = upload("tar", [2])
    assert len(list(Files(pattern))) == 2
    command = [sys.executable, "-c", f"import rainband; rainband.data.Files({pattern!r})[0]"]
    variables = os.environ | {"AWS_SECRET_ACCESS_KEY": "wrong"}
    ended = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert f"DataError: cannot list {folder}/: " in ended.stderr


@pytest.mark.parametrize(("kind", "loaders"), [("tar", 0), ("tar.gz", 2), ("parquet", 2)])
def test_two_workers_equal_a_plain_loop(s3, upload, train, tmp_path, kind, loaders):
    (model := tmp_path / "project" / "model.py").parent.mkdir()
    model.write_text(MODEL)
    params = {"url": upload(kind, SIZES), "keys": keys_of(kind)}
    params["variables"] = s3.address | s3.credentials
    spec = {"mode": "sync", "solver": {"type": "sgd", "lr": 0.5}, "batch_size": 4, "epochs": 2}
    run = train(model, params=params, workers=2, loader_workers=loaders, **spec)

    plain, on_disk = torch.nn.Linear(3, 2), Files(tmp_path / "shards" / "*", window=2)
    plain.load_state_dict({"weight": torch.zeros(2, 3), "bias": torch.zeros(2)})
    optimizer = torch.optim.SGD(plain.parameters(), 0.5)
    for epoch in range(2):
        order = on_disk.shuffled(derive(0, "order", epoch) % 2**32)[0:72]
        for ids in torch.from_numpy(order).split(8):
            optimizer.zero_grad()
            F.cross_entropy(plain(inputs_of(ids)), ids % 2).backward()
            optimizer.step()
    torch.testing.assert_close(run.state_dict(), plain.state_dict(), atol=1e-5, rtol=0)
    ids = torch.arange(72)
    loss = F.cross_entropy(plain(inputs_of(ids)), ids % 2).item()
    assert run.info().eval["loss"] == pytest.approx(loss, abs=1e-5)
