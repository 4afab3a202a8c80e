"""Parquet files. Numbers and lists of them become tensors, and the rest Python's own values."""

from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from rainband.data.file import File
from rainband.data.formats.columns import Column, Key, Rows, from_numpy
from rainband.errors import DataError


def describe(file: File, stream: IO[bytes]) -> dict[Key, Column]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise DataError(
            f"{file} needs the package pyarrow: pip install 'rainband[parquet]'"
        ) from None
    footer = pyarrow.parquet.ParquetFile(stream)
    return {
        field.name: Column(_kind(field.type), footer.metadata.num_rows)
        for field in footer.schema_arrow
        if not field.name.startswith("__index_level_")  # which pandas adds to some files
    }


def load(path: Path, keys: list[Key]) -> list[Rows]:
    import pyarrow.parquet

    # Without threads, which would take the cores from the model.
    with pyarrow.parquet.ParquetFile(path, pre_buffer=False) as opened:
        table = opened.read(list(dict.fromkeys(keys)), use_threads=False)
    return [_rows(table[key]) for key in keys]


class _Values:
    def __init__(self, column: Any) -> None:
        self._column = column

    def __len__(self) -> int:
        return len(self._column)

    def __getitem__(self, row: int) -> Any:
        return _value(self._column[row])


def _rows(column: Any) -> Rows:
    if _is_number(column.type) and not column.null_count:
        return from_numpy(column.to_numpy())
    return _Values(column)


def _value(scalar: Any) -> Any:
    import pyarrow

    if not scalar.is_valid:
        return None
    if isinstance(scalar, pyarrow.ExtensionScalar | pyarrow.DictionaryScalar):
        value = _value(scalar.value)
        is_flat = isinstance(scalar.type, pyarrow.FixedShapeTensorType)
        return value.reshape(scalar.type.shape) if is_flat and isinstance(value, Tensor) else value
    if _is_number(scalar.type):
        return from_numpy(pyarrow.repeat(scalar, 1).to_numpy(zero_copy_only=False))[0]
    if isinstance(scalar, pyarrow.StructScalar):
        return {name: _value(scalar[name]) for name in scalar}
    if not _is_list(scalar.type):
        return scalar.as_py()
    if _is_number((items := scalar.values).type) and not items.null_count:
        return from_numpy(items.to_numpy(zero_copy_only=False))
    values = [_value(item) for item in items]
    shapes = {value.shape if isinstance(value, Tensor) else None for value in values}
    return torch.stack(values) if len(shapes) == 1 and None not in shapes else values


def _kind(kind: Any) -> str | None:
    """Leaves out what writers do differently for the same values."""
    from pyarrow import types

    if types.is_null(kind):  # a writer's guess, for a column that has no value in this file
        return None
    if types.is_dictionary(kind):
        return _kind(kind.value_type)
    if _is_list(kind):
        return (inner := _kind(kind.value_type)) and f"list of {inner}"
    return "struct" if types.is_struct(kind) else str(kind).removeprefix("large_")


def _is_number(kind: Any) -> bool:
    from pyarrow import types

    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def _is_list(kind: Any) -> bool:
    from pyarrow import types

    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))
