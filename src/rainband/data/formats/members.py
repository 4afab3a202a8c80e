"""Decodes a member of a tar shard by its extension. What could run code stays bytes."""

import io
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rainband.data.file import File
from rainband.data.formats.columns import from_numpy
from rainband.errors import DataError

_IMAGE_FORMATS = "JPEG", "PNG", "WEBP", "PPM", "BMP", "GIF", "TIFF"
"""Pillow goes by the contents, and would hand some others to Ghostscript."""


class Member(NamedTuple):
    file: File
    name: str
    data: bytes

    def decoded(self) -> Any:
        decode = _DECODERS.get(self.name.rpartition(".")[2], bytes)
        try:
            return decode(self.data)
        except MemoryError:
            raise
        except Exception as error:  # each decoder has many kinds of its own
            reason = str(error).partition("\n")[0][:200]
            raise DataError(f"cannot decode {self.name} in {self.file}: {reason}") from None


def _image(data: bytes) -> Tensor:
    try:
        from PIL import Image, UnidentifiedImageError
    except ImportError:
        raise DataError("it needs the package Pillow: pip install pillow") from None
    try:
        image = Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS)
    except UnidentifiedImageError:
        raise DataError(f"it is none of {', '.join(_IMAGE_FORMATS)}") from None
    return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)


def _text(data: bytes) -> str:
    return data.decode("utf-8-sig")


def _npy(data: bytes) -> Tensor:
    return from_numpy(np.load(io.BytesIO(data), allow_pickle=False))


def _npz(data: bytes) -> dict[str, Tensor]:
    with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
        return {name: from_numpy(array) for name, array in arrays.items()}


def _pt(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


_KINDS: dict[str, Callable[[bytes], Any]] = {
    "cls cls2 class index inx id": lambda data: int(_text(data)),
    "txt text transcript": _text,
    "json jsn": json.loads,
    "npy": _npy,
    "npz": _npz,
    "pt pth": _pt,
    "jpg jpeg png webp ppm pgm pbm bmp gif tif tiff": _image,
}
_DECODERS = {name: decode for names, decode in _KINDS.items() for name in names.split()}
