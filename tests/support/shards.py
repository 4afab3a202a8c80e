"""Writes numbered samples, `x` and `y`, in each of the kinds of file that `Files` reads."""

import io
import tarfile

import numpy as np
import safetensors.torch
import torch

KINDS = "npz", "safetensors", "pt", "parquet", "tar", "tar.gz"


def keys_of(kind):
    return ["x.npy", "y.cls"] if "tar" in kind else ["x", "y"]


def inputs_of(ids, width=3):
    return (ids[:, None] * torch.arange(1, width + 1)).sin()


def saved(save, value):
    save(file := io.BytesIO(), value)
    return file.getvalue()


def write_tar(path, members):
    """Each member is a name with its bytes, or a `TarInfo`."""
    with tarfile.open(path, "w:gz" if path.name.endswith("gz") else "w") as archive:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                archive.addfile(member)
            else:
                (header := tarfile.TarInfo(member[0])).size = len(member[1])
                archive.addfile(header, io.BytesIO(member[1]))
    return path


def write_shards(folder, kind, sizes, width=3, first=0):
    """Gives their pattern."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, y in enumerate((torch.arange(sum(sizes)) + first).split(sizes)):
        path, x = folder / f"{number:03}.{kind}", inputs_of(y, width)
        if kind == "npz":
            np.savez(path, x=x.numpy(), y=y.numpy())
        elif kind == "parquet":
            import pyarrow.parquet

            rows = pyarrow.FixedSizeListArray.from_arrays(x.flatten().numpy(), width)
            pyarrow.parquet.write_table(pyarrow.table({"x": rows, "y": y.numpy()}), path)
        elif "tar" in kind:
            samples = zip(y.tolist(), x.numpy(), strict=True)
            pairs = [
                [(f"{n}.x.npy", saved(np.save, row)), (f"{n}.y.cls", b"%d" % n)]
                for n, row in samples
            ]
            write_tar(path, [member for pair in pairs for member in pair])
        else:
            save = torch.save if kind == "pt" else safetensors.torch.save_file
            save({"x": x, "y": y.clone()}, path)
    return f"{folder}/*.{kind}"
