"""Our reading and writing of safetensors files, against the library's."""

import io
import math
import random

import pytest
import safetensors
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rainband.rpc.channels import CHUNK_BYTES
from rainband.tensors.flat import DTYPE_NAMES, DTYPES, bytes_of, stream_file
from rainband.tensors.tensorfile import WIDTHS, read_index

seeded = settings(derandomize=True, deadline=None, max_examples=60)


def make_tensor(dtype, shape):
    tensor = torch.empty(shape, dtype=DTYPES[dtype])
    generator = random.Random(math.prod(shape))
    limit = 2 if dtype == "BOOL" else 256
    bytes_of(tensor)[:] = bytes(generator.randrange(limit) for _ in range(tensor.nbytes))
    return tensor


def described(tensors):
    return {
        name: (DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), bytes(bytes_of(tensor)))
        for name, tensor in tensors.items()
    }


def index_of(file):
    return read_index(lambda offset, size: file[offset : offset + size])


names = st.text(min_size=1, max_size=8)
shapes = st.lists(st.integers(0, 5), max_size=3)
tensors = st.builds(make_tensor, st.sampled_from(sorted(DTYPES)), shapes)
states = st.dictionaries(names, tensors, max_size=6)
notes = st.dictionaries(names, st.text(max_size=8), max_size=2)


def test_every_dtype_has_its_width():
    assert {name: dtype.itemsize for name, dtype in DTYPES.items()} == WIDTHS


@seeded
@given(states, notes)
def test_the_library_reads_what_we_stream(state, metadata):
    file = b"".join(stream_file(state, metadata))
    read = {
        name: (found["dtype"], tuple(found["shape"]), bytes(found["data"]))
        for name, found in safetensors.deserialize(file)
    }
    assert read == described(state)
    assert all(entry.offset % WIDTHS[entry.dtype] == 0 for entry in index_of(file).entries.values())


@seeded
@given(states, notes)
def test_we_find_each_tensor_in_what_the_library_writes(state, metadata):
    file = safetensors.torch.save(state, metadata or None)
    index = index_of(file)
    read = {
        name: (entry.dtype, entry.shape, file[entry.offset : entry.offset + entry.size])
        for name, entry in index.entries.items()
    }
    assert (read, index.metadata) == (described(state), metadata)


def test_large_and_strided_tensors_stream_in_full_chunks(tmp_path):
    state = {
        "transposed": torch.arange(600_000.0).view(1000, 600).T,
        "trained": torch.ones(3, requires_grad=True),
        "repeated": torch.tensor([7]).expand(4),
    }
    *full, last = stream_file(state, {"step": "9"})
    assert [len(chunk) for chunk in full] == [CHUNK_BYTES] * 2
    (tmp_path / "file").write_bytes(b"".join([*full, last]))
    with safetensors.safe_open(tmp_path / "file", "pt") as file:
        assert file.metadata() == {"step": "9"}
        assert all(torch.equal(file.get_tensor(name), state[name]) for name in state)


@pytest.mark.parametrize("header", [b"", b"\xff", b"[]", b'{"a": 1}', b'{"a": {"dtype": "F32"}}'])
def test_a_bad_header_is_a_value_error(header):
    with pytest.raises(ValueError, match="not a safetensors file"):
        index_of(len(header).to_bytes(8, "little") + header)


def test_a_pytorch_file_is_a_value_error():
    torch.save({"a": torch.ones(1)}, file := io.BytesIO())
    with pytest.raises(ValueError, match="not a safetensors file"):
        index_of(file.getvalue())
