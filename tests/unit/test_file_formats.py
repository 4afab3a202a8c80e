"""Tar shards and Parquet, as people's tools write them."""

import json
import pickle
import sys
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from rainband import ModelError
from rainband.data import Files
from rainband.errors import DataError
from tests.support.shards import saved, write_shards, write_tar

CLEAN = [("a.txt", b"one"), ("a.cls", b"1"), ("b.txt", b"two"), ("b.cls", b"2")]


def entry(name, kind, target=""):
    header = tarfile.TarInfo(name)
    header.type, header.linkname = kind, target
    return header


def test_members_are_decoded_by_extension_and_never_unpickled(tmp_path):
    members = {
        "cls": b"7\n",
        "txt": "café".encode(),
        "meta.json": b'{"a": [1]}',
        "npy": saved(np.save, np.array([1, 2], ">i2")),
        "pt": saved(lambda file, value: torch.save(value, file), torch.tensor([3])),
        "pickle": pickle.dumps(1),
    }
    path = write_tar(tmp_path / "a.tar", [(f"v1.0/s.{k}", data) for k, data in members.items()])
    sample = Files(path)[0]
    assert (sample.pop("npy").tolist(), sample.pop("pt").tolist()) == ([1, 2], [3])
    assert sample == {"cls": 7, "txt": "café", "meta.json": {"a": [1]}, "pickle": pickle.dumps(1)}
    assert Files(path, ["__key__", "cls"], decode={"cls": len})[0] == ("v1.0/s", 2)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("s.pt", saved(lambda file, value: torch.save(value, file), torch.nn.Linear(1, 1))),
        ("s.npy", saved(np.save, np.array([{}]))),
        ("s.cls", b"cat"),
        ("s.jpg", b"%!PS-Adobe-3.0 EPSF-3.0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_member_that_cannot_be_decoded_is_named(tmp_path, name, data):
    with pytest.raises(DataError, match=f"cannot decode {name} in .*a.tar"):
        Files(write_tar(tmp_path / "a.tar", [(name, data)]))[0]


def test_images_of_any_mode_become_rgb_tensors(tmp_path):
    image = pytest.importorskip("PIL.Image")
    grey = saved(lambda file, each: each.save(file, "JPEG"), image.new("L", (4, 2), 128))
    red = saved(lambda file, each: each.save(file, "PNG"), image.new("RGBA", (4, 2), "red"))
    data = Files(write_tar(tmp_path / "a.tar", [("a.JPG", grey), ("b.png", red)]), ["jpg;png"])
    batch = torch.stack([sample[0] for sample in data])
    assert (batch.shape, batch.dtype) == ((2, 3, 2, 4), torch.uint8)
    assert batch[:, :, 0, 0].tolist() == [[128, 128, 128], [255, 0, 0]]


@pytest.mark.parametrize("name", ["a.tar", "a.TAR.GZ", "a.tgz"])
def test_an_untidy_shard_reads_like_a_clean_one(tmp_path, name):
    members = [
        entry("./", tarfile.DIRTYPE),
        entry("./v1.0", tarfile.DIRTYPE),
        ("./LICENSE", b"2"),
        ("./._a.txt", b"\0"),
        ("./a.TXT", b"one"),
        entry("./b.cls", tarfile.LNKTYPE, "./LICENSE"),
        ("./.DS_Store", b"\0"),
        ("a.cls", b"1"),
        ("./b.txt", b"two"),
    ]
    clean = list(Files(write_tar(tmp_path / "clean.tar", CLEAN)))
    assert list(Files(write_tar(tmp_path / name, members))) == clean
    assert clean == [{"cls": 1, "txt": "one"}, {"cls": 2, "txt": "two"}]


@pytest.mark.parametrize(
    ("extra", "complaint"),
    [
        (("README.md", b""), "the sample README has no '(cls|txt)'; it has 'md'"),
        (("a.cls", b"3"), "holds a.cls twice"),
        (entry("c.txt", tarfile.SYMTYPE, "/elsewhere"), "c.txt is a link .* --dereference"),
    ],
)
def test_a_shard_that_cannot_be_read_as_samples_says_why(tmp_path, extra, complaint):
    with pytest.raises(DataError, match=complaint):
        Files(write_tar(tmp_path / "a.tar", [extra, *CLEAN]))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("a.tar", lambda data: data[:2048]),  # between two samples
        ("a.tar", lambda data: data[:2561]),
        ("a.tar", lambda data: data[:2048] + b"?" + data[2049:]),
        ("a.tar", lambda data: data + data),
        ("a.tar", lambda data: b""),
        ("a.tgz", lambda data: data[:-4]),
    ],
)
def test_a_damaged_shard_never_passes_for_a_shorter_one(tmp_path, name, damage):
    path = write_tar(tmp_path / name, CLEAN)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DataError, match=f"{name} is not a whole"):
        Files(path)


@pytest.mark.parametrize(
    ("counts", "sidecars"),
    [
        ([3, 3, 2], {}),
        (3, {}),
        (None, {"sizes.json": {"000.tar": 3, "001.tar": 3}}),
        (None, {"000_stats.json": {"successes": 3}, "001_stats.json": {"successes": 3}}),
        (
            None,
            {
                "sizes.json": ["of another tool"],
                "_info.json": {"splits": {"a": {"filenames": ["001.tar"], "shard_lengths": [3]}}},
            },
        ),
    ],
)
def test_counts_are_trusted_at_the_start_and_verified_when_read(tmp_path, counts, sidecars):
    pattern = write_shards(tmp_path, "tar", [3, 4, 2])
    for name, content in sidecars.items():
        (tmp_path / name).write_text(json.dumps(content))
    data = Files(pattern, ["y.cls"], counts=counts)
    assert (len(data), data[0], data[-1]) == (8, (0,), (8,))
    with pytest.raises(DataError, match=r"001\.tar has 4 samples, and the run began with 3"):
        data[3]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"counts": [1]}, "counts has 1 numbers, for 2 shards"),
        ({"counts": -1}, "counts is -1"),
        ({"counts": 1.5}, "counts is 1.5"),
        ({"cache_gb": 0}, "cache_gb is 0"),
        ({"keys": []}, "keys is empty"),
        ({"decode": {"jpg": bytes}}, "decode has 'jpg', which is none of the keys"),
    ],
)
def test_a_bad_argument_is_named(tmp_path, arguments, complaint):
    with pytest.raises(ModelError, match=complaint):
        Files(write_shards(tmp_path, "tar", [1, 1]), **arguments)


def test_local_shards_need_no_cache(tmp_path, monkeypatch):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a file"))
    assert len(list(Files(write_shards(tmp_path, "tar", [2, 0, 1])))) == 3


def plain(value):
    if isinstance(value, torch.Tensor):
        return str(value.dtype).removeprefix("torch."), value.tolist()
    return [*map(plain, value)] if isinstance(value, list) else value


def test_parquet_gives_tensors_for_numbers_and_plain_values_for_the_rest(tmp_path):
    image, tensors = {"bytes": b"\xff", "path": None}, np.arange(4, dtype="i2").reshape(2, 2, 1)
    columns = {
        "number": (pa.array([1, 2], pa.int8()), [("int8", 1), ("int8", 2)]),
        "gap": (pa.array([None, 0.5], pa.float32()), [None, ("float32", 0.5)]),
        "flag": ([True, False], [("bool", True), ("bool", False)]),
        "text": (pa.array(["a", None]).dictionary_encode(), ["a", None]),
        "tokens": ([[1, 2], []], [("int64", [1, 2]), ("int64", [])]),
        "holes": ([[1, None], None], [[("int64", 1), None], None]),
        "grid": ([[[1], [2]], [[1], []]], [("int64", [[1], [2]]), [("int64", [1]), ("int64", [])]]),
        "tensor": (
            pa.FixedShapeTensorArray.from_numpy_ndarray(tensors),
            [("int16", each) for each in tensors.tolist()],
        ),
        "words": ([["a", "b"], []], [["a", "b"], []]),
        "image": ([image, None], [image, None]),
    }
    table = pa.table({name: stored for name, (stored, _) in columns.items()})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=1)
    samples = list(Files(tmp_path / "a.parquet"))
    for name, (_, expected) in columns.items():
        assert [plain(sample[name]) for sample in samples] == expected, name


def test_parquet_files_may_differ_in_their_writers_but_not_in_their_values(tmp_path):
    for number, column in enumerate([["a"], pa.array(["b"], pa.large_string()), [None], [1]]):
        pq.write_table(pa.table({"text": column}), tmp_path / f"{number}.parquet")
    assert list(Files(tmp_path / "{0..2}.parquet", "text")) == [("a",), ("b",), (None,)]
    with pytest.raises(DataError, match=r"3\.parquet a sample of 'text' is int64, but .* string"):
        Files(tmp_path / "*.parquet")


def test_parquet_without_its_package_names_the_extra(tmp_path, monkeypatch):
    pattern = write_shards(tmp_path, "parquet", [1])
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(DataError, match=r"needs the package pyarrow: .*rainband\[parquet\]"):
        Files(pattern)
