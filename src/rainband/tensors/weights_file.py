"""A file of weights: its names, and what its bytes tell with no torch and nothing unpickled."""

import json
import os
import re
import zipfile
from pathlib import Path
from typing import BinaryIO

UNREADABLE = (
    "is neither a whole safetensors file nor a plain PyTorch state dict; "
    "save it with torch.save(model.state_dict(), path)"
)

_ZIP_START, _ZIP_END = b"PK\x03\x04", b"PK\x05\x06"
_ZIP_END_WITHIN = 1 << 17
_OLD_FORMAT = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
"""The number with which `torch.save` began a file before it wrote zips."""
_MODULE = re.compile(rb"\x80\x02c[^\n]+\n[^\n]+\nq\x00\)\x81.*_parameters.*_buffers", re.DOTALL)
"""The start of a pickle of one object that has the attributes of an `nn.Module`."""
_MOST_INDEX_BYTES = 10_000_000
"""A longer list of tensors is left to the worker, since reading it would hold everything up."""


def plain_name(key: str) -> str:
    """A state dict's key as it is without `torch.compile`, which wraps a module in another."""
    return ".".join(part for part in key.split(".") if part != "_orig_mod")


def is_safetensors(start: bytes) -> bool:
    """Anything else is for `torch.load`, whatever the file is called."""
    return start[8:9] == b"{"


def is_unreadable(path: Path) -> bool:
    """True only if every worker would refuse it. Whether it fits the model, only they can tell."""
    with path.open("rb") as file:
        start, size = file.read(32), os.fstat(file.fileno()).st_size
        if is_safetensors(start):
            return _is_broken_safetensors(file, size)
        if start.startswith(_ZIP_START):
            return _is_another_zip(file, size)
        return _OLD_FORMAT not in start


def _is_broken_safetensors(file: BinaryIO, size: int) -> bool:
    file.seek(0)
    if (length := int.from_bytes(file.read(8), "little")) > _MOST_INDEX_BYTES:
        return length > size
    try:
        tensors = json.loads(file.read(length))
        tensors.pop("__metadata__", None)
        end: int = max((each["data_offsets"][1] for each in tensors.values()), default=0)
        return 8 + length + end != size
    except (LookupError, TypeError, ValueError, RecursionError):
        return True


def _is_another_zip(file: BinaryIO, size: int) -> bool:
    file.seek(max(size - _ZIP_END_WITHIN, 0))
    _, found, end = file.read().rpartition(_ZIP_END)
    if not found:  # it was cut short
        return True
    if int.from_bytes(end[8:12], "little") > _MOST_INDEX_BYTES:
        return False
    try:
        with zipfile.ZipFile(file) as archive:
            names = {name.partition("/")[2].lower(): name for name in archive.namelist()}
            if "data.pkl" not in names or "constants.pkl" in names:  # the second is TorchScript's
                return True
            with archive.open(names["data.pkl"]) as pickled:
                return bool(_MODULE.match(pickled.read(1_000)))
    except Exception:  # PyTorch's reader takes some zips that Python's does not
        return False
