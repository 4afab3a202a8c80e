import weakref

import numpy as np
import pytest
import safetensors.torch
import torch

from rainband import ModelError
from rainband.data import Files
from rainband.data.formats import kinds

SAVERS = {
    "npz": lambda arrays, path: np.savez_compressed(
        path, **{k: v.numpy() for k, v in arrays.items()}
    ),
    "safetensors": safetensors.torch.save_file,
    "pt": torch.save,
}


def write_parts(folder, sizes, kind="npz"):
    for number, ids in enumerate(torch.arange(sum(sizes)).split(sizes)):
        arrays = {"x": ids[:, None].repeat(1, 3).float(), "y": ids.clone()}
        SAVERS[kind](arrays, folder / f"{number:03}.{kind}")
    return str(folder / f"*.{kind}")


@pytest.mark.parametrize("kind", SAVERS)
def test_samples_are_rows_in_the_order_of_the_files(tmp_path, kind):
    pattern = write_parts(tmp_path, [3, 0, 1, 4], kind)
    assert [sample["y"].item() for sample in Files(pattern)] == list(range(8))
    y, x = Files(pattern, keys=["y", "x"])[-1]
    assert (y.item(), x.tolist()) == (7, [7, 7, 7])


def test_ordinary_but_unusual_files_read_like_clean_ones(tmp_path):
    folder = tmp_path / "run [1]"
    folder.mkdir()
    x = np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3))
    np.savez(folder / "a.npz", x=x, version=2, names=np.array(["p", "q"]))
    (folder / "a.npz").rename(folder / "A.NPZ")
    assert {k: v.tolist() for k, v in Files(folder / "A.NPZ")[1].items()} == {"x": [3, 4, 5]}
    torch.save(
        (torch.ones(2, 3), torch.arange(2)), folder / "b.pt", _use_new_zipfile_serialization=False
    )
    assert Files([folder / "b.pt"])[1][1] == 1


@pytest.mark.parametrize("files", [10, 100])
def test_an_epoch_reads_each_file_once_and_holds_few(tmp_path, monkeypatch, files):
    data = Files(write_parts(tmp_path, [5 + n % 7 for n in range(files)]), window=3)
    load, loaded, most = kinds.load, [], 0

    def spy(*arguments):
        loaded.append(weakref.ref((columns := load(*arguments))[0]))
        return columns

    monkeypatch.setattr(kinds, "load", spy)
    order, samples = data.shuffled(seed=1), []
    for start in range(0, len(data), 4):
        samples += data.__getitems__(order[start : min(start + 4, len(data))].tolist())
        most = max(most, sum(column() is not None for column in loaded))
    seen = [sample["y"].item() for sample in samples]
    assert sorted(seen) == list(range(len(data))) != seen
    assert (len(loaded), most) == (files, 6)
    assert data.shuffled(seed=2)[0 : len(data)].tolist() != seen


@pytest.mark.parametrize("kind", SAVERS)
def test_a_corrupt_file_is_named(tmp_path, kind):
    pattern, path = write_parts(tmp_path, [50, 50], kind), tmp_path / f"001.{kind}"
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(ModelError, match=f"001.{kind}"):
        Files(pattern)


@pytest.mark.parametrize(
    ("arrays", "complaint"),
    [
        (
            {"x": np.ones((2, 4), "f4"), "y": [1, 2]},
            r"001.npz a sample of 'x' is torch.float32 \[4\]",
        ),
        ({"x": np.ones((2, 3), "f8"), "y": [1, 2]}, "001.npz a sample of 'x' is torch.float64"),
        ({"x": np.ones((2, 3), "f4")}, "001.npz has no array 'y'; it has 'x'"),
        ({"x": np.ones((2, 3), "f4"), "y": [1]}, "001.npz have different numbers of rows"),
    ],
)
def test_a_mismatched_file_is_named(tmp_path, arrays, complaint):
    pattern = write_parts(tmp_path, [2])
    np.savez(tmp_path / "001.npz", **arrays)
    with pytest.raises(ModelError, match=complaint):
        Files(pattern)


def test_a_pickled_object_is_never_loaded(tmp_path):
    torch.save({"x": torch.nn.Linear(1, 1)}, tmp_path / "a.pt")
    with pytest.raises(ModelError, match=r"a\.pt is not a whole"):
        Files(tmp_path / "*.pt")


def test_no_match_says_where_it_looked(tmp_path):
    with pytest.raises(ModelError, match=r"no file matches .*\*\.npz on this worker"):
        Files(tmp_path / "*.npz")
