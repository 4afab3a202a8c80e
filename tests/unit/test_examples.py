"""The examples are plain PyTorch, and Fashion-MNIST is found, or downloaded, safely."""

import difflib
import gzip
import hashlib
import importlib.util
import struct
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests.support.pages import blocks

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def idx(shape, values):
    return bytes([0, 0, 8, len(shape)]) + struct.pack(f">{len(shape)}I", *shape) + bytes(values)


# Each made-up image is a single shade.
CONTENTS = {
    "train-images-idx3-ubyte": idx((3, 28, 28), [0] * 784 + [51] * 784 + [255] * 784),
    "train-labels-idx1-ubyte": idx((3,), [9, 0, 4]),
    "t10k-images-idx3-ubyte": idx((2, 28, 28), [102] * 2 * 784),
    "t10k-labels-idx1-ubyte": idx((2,), [7, 1]),
}
FILES = {f"{stem}.gz": gzip.compress(content) for stem, content in CONTENTS.items()}
TRAIN_FILES = ["train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"]


class Mirror(ThreadingHTTPServer):
    """Serves `files` on loopback, answering only once `together` requests are waiting."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), MirrorHandler)
        self.files = dict(FILES)
        self.requests = []
        self.together = threading.Barrier(1)


class MirrorHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.removeprefix("/")
        self.server.requests.append(name)
        if name == TRAIN_FILES[0]:
            self.server.together.wait(timeout=30)
        if name not in self.server.files:
            self.send_error(404)
            return
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.server.files[name])


def import_example(path):
    spec = importlib.util.spec_from_file_location(Path(path).stem, EXAMPLES / path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def labels_of(dataset):
    return dataset.tensors[1].tolist()


@pytest.fixture
def mirror():
    with Mirror() as server:
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01})
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "rainband" / "fashion-mnist"


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "data"
    path.mkdir()
    for name, content in FILES.items():
        (path / name).write_bytes(content)
    return path


@pytest.fixture
def fashion_data(mirror, cache, tmp_path, monkeypatch):
    """The data module, on a machine without Debian's copy, downloading from `mirror`."""
    module = import_example("fashion_mnist/fashion_data.py")
    module.URL = f"http://127.0.0.1:{mirror.server_port}"
    module.DEBIAN_FOLDER = tmp_path / "not-installed"
    module.SHA256 = {stem: hashlib.sha256(data).hexdigest() for stem, data in CONTENTS.items()}
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setitem(sys.modules, "fashion_data", module)
    return module


def test_a_given_folder_yields_normalised_images_and_labels(fashion_data, folder, mirror):
    images, labels = fashion_data.load_split("train", str(folder)).tensors

    shades = (torch.tensor([0.0, 0.2, 1.0]) - 0.286) / 0.353
    torch.testing.assert_close(images, shades.view(3, 1, 1, 1).expand(3, 1, 28, 28))
    torch.testing.assert_close(labels, torch.tensor([9, 0, 4]))
    assert mirror.requests == []


def test_a_missing_folder_is_an_error_and_never_a_fallback(fashion_data, folder, tmp_path, mirror):
    fashion_data.DEBIAN_FOLDER = folder

    with pytest.raises(FileNotFoundError, match=r"typo/train-images.*params\.data"):
        fashion_data.load_split("train", str(tmp_path / "typo"))
    assert mirror.requests == []


def test_debians_copy_is_preferred_to_a_download(fashion_data, folder, mirror):
    fashion_data.DEBIAN_FOLDER = folder

    assert labels_of(fashion_data.load_split("t10k")) == [7, 1]
    assert mirror.requests == []


def test_a_download_happens_once(fashion_data, mirror, cache):
    for _ in range(2):
        assert labels_of(fashion_data.load_split("train")) == [9, 0, 4]

    assert mirror.requests == TRAIN_FILES
    assert sorted(path.name for path in cache.iterdir()) == TRAIN_FILES


def test_workers_may_download_at_the_same_time(fashion_data, mirror, cache):
    mirror.together = threading.Barrier(4)

    with ThreadPoolExecutor(4) as pool:
        datasets = list(pool.map(fashion_data.load_split, ["train"] * 4))

    assert mirror.requests.count(TRAIN_FILES[0]) == 4
    assert [labels_of(dataset) for dataset in datasets] == [[9, 0, 4]] * 4
    assert {path.name: path.read_bytes() for path in cache.iterdir()} == {
        name: FILES[name] for name in TRAIN_FILES
    }


@pytest.mark.parametrize(
    ("served", "message"),
    [
        pytest.param(gzip.compress(idx((3,), [1, 2, 3])), "have SHA-256", id="bad checksum"),
        pytest.param(FILES[TRAIN_FILES[1]][:-10], "could not download", id="cut short"),
        pytest.param(b"<html>Please log in</html>", "could not download", id="not gzip"),
    ],
)
def test_a_bad_download_is_refused_and_not_kept(fashion_data, mirror, cache, served, message):
    mirror.files[TRAIN_FILES[1]] = served

    with pytest.raises(OSError, match=message):
        fashion_data.load_split("train")
    assert [path.name for path in cache.iterdir()] == TRAIN_FILES[:1]

    mirror.files = FILES
    assert labels_of(fashion_data.load_split("train")) == [9, 0, 4]


def test_a_failed_download_says_what_to_do(fashion_data, mirror):
    mirror.files = {}

    with pytest.raises(OSError, match=r"train-images.*404.*set params\.data"):
        fashion_data.load_split("train")


def test_the_checksums_match_debians_copy():
    module = import_example("fashion_mnist/fashion_data.py")
    if not module.DEBIAN_FOLDER.is_dir():
        pytest.skip("Debian's dataset-fashion-mnist is not installed")

    for stem, expected in module.SHA256.items():
        with gzip.open(module.DEBIAN_FOLDER / f"{stem}.gz") as file:
            assert hashlib.file_digest(file, "sha256").hexdigest() == expected


@pytest.mark.usefixtures("fashion_data")
@pytest.mark.parametrize(
    ("name", "arguments", "parameters"),
    [
        ("mlp", [{}], 785 * 256 + 257 * 128 + 129 * 10),
        ("mlp", [{"widths": [32]}], 785 * 32 + 33 * 10),
        ("convnet", [], 10 * 32 + 289 * 64 + 3137 * 128 + 129 * 10),
    ],
)
def test_the_fashion_models_fit_their_data(folder, name, arguments, parameters):
    example = import_example(f"fashion_mnist/{name}.py")
    model = example.build_model(*arguments)
    params = {"data": str(folder)}

    assert sum(parameter.numel() for parameter in model.parameters()) == parameters
    assert model(example.train_data(params).tensors[0]).shape == (3, 10)
    assert labels_of(example.eval_data(params)) == [7, 1]


def test_digits_learns_in_plain_pytorch():
    digits = import_example("digits.py")
    images, labels = digits.train_data().tensors
    held_out_images, held_out_labels = digits.eval_data().tensors
    torch.manual_seed(0)
    model = digits.build_model({})
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

    for _ in range(50):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()

    assert (len(labels), len(held_out_labels)) == (1437, 360)
    assert (model(held_out_images).argmax(dim=1) == held_out_labels).float().mean() > 0.94


def lines_of(name):
    lines = (EXAMPLES / f"scripts/{name}.py").read_text().splitlines()
    return [line.strip() for line in lines if line]


@pytest.mark.parametrize(("name", "most"), [("cnn", 6), ("gpt", 6), ("gan", 7), ("lora", 6)])
def test_a_script_differs_from_its_plain_form_by_a_few_lines(name, most):
    """As `diff -wB` counts them."""
    plain, own = lines_of(f"{name}_plain"), lines_of(name)
    assert not any("rainband" in line for line in plain)
    changes = [line[0] for line in difflib.ndiff(plain, own)]
    assert 0 < max(changes.count("+"), changes.count("-")) <= most


@pytest.mark.parametrize(("number", "name"), [(0, "cnn"), (1, "gpt")])
def test_the_manual_has_the_diffs_of_the_examples(number, name):
    diff = blocks("docs/porting.md", "diff")[number].splitlines()
    changes = list(difflib.ndiff(lines_of(f"{name}_plain"), lines_of(name)))
    for sign in "+-":
        shown = [line[1:].strip() for line in diff if line.startswith(sign)]
        assert shown == [line[2:] for line in changes if line[0] == sign]
