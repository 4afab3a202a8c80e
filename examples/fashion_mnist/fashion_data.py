"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) as tensors, downloaded if it is not at hand."""

import gzip
import hashlib
import os
import struct
import urllib.request
import uuid
import zlib
from http.client import HTTPException
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
# The official location has no HTTPS; the checksums are what make the download trustworthy.
URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
# Of the decompressed contents, so that they hold for Debian's recompressed copies too.
SHA256 = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
MEAN, STD = 0.286, 0.353  # of the training pixels, on a scale of 0 to 1


def load_split(split: str, folder: str | None = None) -> TensorDataset:
    """The "train" or "t10k" split: normalised images of shape (1, 28, 28), and their labels."""
    images = _read_idx(_find(f"{split}-images-idx3-ubyte", folder))
    labels = _read_idx(_find(f"{split}-labels-idx1-ubyte", folder))
    # In place, because each copy of the training images takes 188 MB.
    inputs = images.unsqueeze(1).float().div_(255).sub_(MEAN).div_(STD)
    return TensorDataset(inputs, labels.long())


def _read_idx(path: Path) -> torch.Tensor:
    # Three bytes of magic, the rank, a big-endian size per dimension, then a byte per value.
    content = bytearray(gzip.decompress(path.read_bytes()))
    rank = content[3]
    shape = struct.unpack_from(f">{rank}I", content, 4)
    return torch.frombuffer(content, dtype=torch.uint8, offset=4 + 4 * rank).view(shape)


def _find(stem: str, folder: str | None) -> Path:
    name = f"{stem}.gz"
    if folder is not None:
        path = Path(folder).expanduser() / name
        if not path.is_file():
            raise FileNotFoundError(
                f"{path} does not exist; params.data must name a folder with Fashion-MNIST's "
                "four .gz files, or be left out to download them"
            )
        return path
    if (DEBIAN_FOLDER / name).is_file():
        return DEBIAN_FOLDER / name
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = cache / "rainband" / "fashion-mnist" / name
    if not path.is_file():
        _store(path, _download(f"{URL}/{name}", SHA256[stem]))
    return path


def _download(url: str, sha256: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            compressed = response.read()
        digest = hashlib.sha256(gzip.decompress(compressed)).hexdigest()
    except (OSError, HTTPException, EOFError, zlib.error) as error:
        raise OSError(
            f"could not download {url} ({error}); set params.data to a folder that holds the "
            "data set, or install Debian's dataset-fashion-mnist"
        ) from error
    if digest != sha256:
        raise OSError(f"the contents of {url} have SHA-256 {digest}, not {sha256}")
    return compressed


def _store(path: Path, content: bytes) -> None:
    # Workers may all get here at once. Each writes a file of its own and renames it into place,
    # so no lock is needed and nobody ever reads half a file.
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
