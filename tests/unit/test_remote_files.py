"""`Files` on a store: listing, the cache, fetching ahead, failures and changes."""

import multiprocessing
import os
import pickle
import signal
import stat
import sys

import pytest
import torch

from rainband import RunSpec
from rainband.data import Files, remote
from rainband.errors import DataError
from rainband.trainer.data.batches import Batches
from tests.support.faulty_store import FaultyStore
from tests.support.model_files import open_model
from tests.support.shards import KINDS, inputs_of, keys_of, write_shards
from tests.support.waiting import wait_for

FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(remote, "PAUSES", [0, 0, 0])
    monkeypatch.setattr(FaultyStore, "requests", [])
    monkeypatch.setattr(FaultyStore, "faults", {})
    return FaultyStore


@pytest.fixture
def copies(tmp_path):
    return tmp_path / "cache/rainband/data/copies"


def remotely(folder, kind, sizes, **arguments):
    return "faulty://" + write_shards(folder, kind, sizes, **arguments)


def ids(data):
    return [int(sample[1]) for sample in data]


@pytest.mark.parametrize("kind", KINDS)
def test_a_store_gives_the_samples_that_a_disk_does(tmp_path, kind):
    pattern = write_shards(tmp_path, kind, [3, 0, 1, 4])
    for scheme in ("", "file://", "faulty://"):
        data = Files(scheme + pattern, keys_of(kind))
        assert ids(data) == ids(pickle.loads(pickle.dumps(data))) == list(range(8))  # noqa: S301
        assert torch.equal(torch.stack([x for x, _ in data]), inputs_of(torch.arange(8)))


def test_a_store_is_sorted_and_matched_as_a_disk_is(tmp_path):
    for first, folder in enumerate(["a", "a-b", "a.b/c", ".hidden"]):
        write_shards(tmp_path / folder, "npz", [1], first=first)
    (tmp_path / "a/._000.npz").write_bytes(b"of macOS")
    for pattern, expected in {"**/*.npz": [0, 1, 2], ".h*/*": [3], "{a-b,a}/*": [1, 0]}.items():
        for scheme in ("", "faulty://"):
            assert ids(Files(f"{scheme}{tmp_path}/{pattern}", ["x", "y"])) == expected


def test_a_range_takes_one_listing_and_names_a_missing_file(tmp_path, store):
    write_shards(tmp_path, "tar", [1] * 20)
    data = Files(f"faulty://{tmp_path}/{{001..019}}.tar", keys_of("tar"), counts=[1] * 19)
    assert [verb for verb, name, _ in store.requests if verb == "list" or "." in name] == ["list"]
    assert ids(data) == list(range(1, 20))
    for scheme in ("", "faulty://"):
        with pytest.raises(DataError, match=r"020\.tar"):
            Files(f"{scheme}{tmp_path}/{{000..020}}.tar")


def test_an_unknown_scheme_is_named():
    with pytest.raises(DataError, match="unknown scheme s4"):
        Files("s4://bucket/*.tar")


@pytest.mark.parametrize("kind", ["npz", "safetensors", "parquet"])
def test_the_start_reads_only_headers(tmp_path, store, kind):
    assert len(Files(remotely(tmp_path, kind, [100], width=5000))) == 100
    assert sum(size for *_, size in store.requests) < (tmp_path / f"000.{kind}").stat().st_size / 4


def test_shards_are_counted_once_for_each_version(tmp_path, store, copies):
    pattern = remotely(tmp_path, "tar", [2, 3])
    assert len(Files(pattern, keys_of("tar"))) == 5
    for copy in list(copies.iterdir()):
        copy.unlink()
    write_shards(tmp_path, "tar", [20])
    assert len(Files(pattern, keys_of("tar"))) == 23
    assert store.downloads() == ["000.tar", "001.tar", "000.tar"]


@pytest.mark.parametrize("verb", ["list", "info", "range", "get"])
def test_a_passing_failure_is_tried_again(tmp_path, store, verb):
    pattern = remotely(tmp_path, "npz", [2])
    store.faults[verb] = [ConnectionError("busy")] * 3
    assert ids(Files(pattern, ["x", "y"])) == [0, 1]
    assert not store.faults[verb]


def test_a_download_that_is_cut_short_is_tried_again(tmp_path, store):
    store.faults["get"] = [lambda target: os.truncate(target, 10)]
    assert ids(Files(remotely(tmp_path, "npz", [2]), ["x", "y"])) == [0, 1]
    assert store.downloads() == ["000.npz"] * 2


@pytest.mark.parametrize("kind", ["npz", "pt", "parquet"])
@pytest.mark.parametrize("verb", ["range", "get"])
def test_a_lasting_failure_names_the_file_and_the_cause(tmp_path, store, copies, kind, verb):
    store.faults[verb] = [ConnectionError("no route")] * 100
    with pytest.raises(DataError, match=rf"^cannot read faulty://.*000\.{kind}: no route"):
        Files(remotely(tmp_path, kind, [2]))[0]
    assert not list(copies.glob("*"))


def test_a_copy_is_not_served_to_whom_the_store_refuses(tmp_path, store, copies):
    pattern = remotely(tmp_path, "npz", [2])
    Files(pattern)[0]
    assert stat.S_IMODE(copies.parent.stat().st_mode) == 0o700
    data = Files(pattern)
    store.faults["info"] = [PermissionError("Access Denied")]
    with pytest.raises(DataError, match=r"000\.npz: Access Denied"):
        data[0]


@pytest.mark.parametrize(
    ("scheme", "was_read"), [("", False), ("", True), ("faulty://", False), ("faulty://", True)]
)
def test_a_file_that_has_changed_is_named_though_its_size_is_the_same(tmp_path, scheme, was_read):
    pattern = scheme + write_shards(tmp_path, "tar", [2])
    os.utime(tmp_path / "000.tar", (0, 1))
    data, other = (Files(pattern, keys_of("tar"), counts=[2]) for _ in range(2))
    if was_read:  # so that it is in the cache, or open
        (other if scheme else data)[0]
    write_shards(tmp_path, "tar", [2], first=5)
    with pytest.raises(DataError, match=r"000\.tar has changed since the run began"):
        data[0]
    assert ids(Files(pattern, keys_of("tar"))) == [5, 6]


def test_the_cache_keeps_to_its_limit_and_spares_what_is_in_use(tmp_path, store, copies):
    pattern = remotely(tmp_path, "npz", [1] * 20)
    limit = 5 * (tmp_path / "000.npz").stat().st_size
    data, other = (Files(pattern, window=1, cache_gb=limit / 1e9) for _ in range(2))
    other[0]
    (in_use,) = copies.iterdir()
    for index in range(20):
        assert data[index]["y"] == index
        assert sum(copy.stat().st_size for copy in copies.iterdir()) <= limit
    assert in_use.exists()
    assert len(store.downloads()) == 20
    with pytest.raises(DataError, match=r"000\.npz takes .* cache_gb is 1e-07; raise it"):
        Files(pattern, cache_gb=1e-7)[0]


def test_a_kill_during_a_download_leaves_nothing_in_the_way(tmp_path, store, copies):
    data = Files(remotely(tmp_path, "npz", [2]), ["x", "y"])

    def die(target):
        os.truncate(target, 10)
        os.kill(os.getpid(), signal.SIGKILL)

    store.faults["get"] = [die]
    (child := FORK.Process(target=ids, args=[data])).start()
    child.join()
    store.faults.clear()
    assert (child.exitcode, [each.suffix for each in copies.iterdir()]) == (-9, [".draft"])
    assert (ids(data), [each.suffix for each in copies.iterdir()]) == ([0, 1], [""])


def test_processes_that_share_a_cache_download_each_file_once(tmp_path):
    data = Files(remotely(tmp_path, "npz", [1] * 30), ["x", "y"])

    def read():
        is_right = ids(data) == list(range(30))
        sys.exit(len(FaultyStore.downloads()) if is_right else 100)

    children = [FORK.Process(target=read) for _ in range(3)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert sum(child.exitcode for child in children) == 30


def batches_of(folder, train, held_out=None, **keys):
    recipe = open_model(folder)
    recipe.train_data, recipe.eval_data = lambda: train, held_out and (lambda: held_out)
    return Batches(recipe, RunSpec(model="model.py", **keys))


def await_copies(copies, count):
    wait_for(lambda: sum(not each.suffix for each in copies.glob("*")) >= count)


@pytest.mark.parametrize("shuffle", [True, False])
def test_the_next_files_are_fetched_ahead_across_the_end_of_an_epoch(
    tmp_path, store, monkeypatch, shuffle
):
    data = Files(remotely(tmp_path, "npz", [4] * 9), ["x", "y"], window=2)
    batches, wanted = batches_of(tmp_path, data, batch_size=2, epochs=2, shuffle=shuffle), []
    fetcher = data._own_fetcher()
    monkeypatch.setattr(fetcher, "want", lambda files: wanted.append({f.name for f in files}))
    for batch in range(36):
        (((_, y), _),) = batches.take(batch, [])
        assert {f"{n // 4:03}.npz" for n in y.tolist()} <= wanted[max(batch - 2, 0)]
    assert max(map(len, wanted)) == 4


def test_training_and_held_out_files_arrive_before_they_are_read(tmp_path, store, copies):
    train = Files(remotely(tmp_path / "train", "npz", [4] * 9), ["x", "y"], window=2)
    held_out = Files(remotely(tmp_path / "held", "pt", [2] * 9), ["x", "y"], window=2)
    batches = batches_of(tmp_path, train, held_out, batch_size=2, shuffle=False)
    batches.take(0, [])
    await_copies(copies, 6)
    batches.take_eval(4)
    await_copies(copies, 8)
    names = [f"00{n}.npz" for n in range(4)] + [f"00{n}.pt" for n in (0, 1, 4, 5)]
    assert sorted(store.downloads()) == sorted(names)
