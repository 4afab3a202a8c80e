"""Tensor chunks on the `Train` stream, encoded and decoded without protobuf's copies.

The bytes on the wire are ordinary `TrainRequest` and `TrainResponse` messages. `data` is their
first field, so we can write it straight from a tensor's memory and read it where it arrived.
"""

import re
from collections.abc import Iterator
from typing import TypeVar

from rainband.rpc.channels import CHUNK_BYTES
from rainband.v1.shard_pb2 import Chunk, Receipt, TrainRequest, TrainResponse

TRAIN_METHOD = "/rainband.v1.ShardService/Train"

# The parts of a push or a pull.
GRADIENT = "gradient"
WEIGHTS = "weights"
CHANGE = "change"
"""What an elastic exchange adds to the centre; or a replica less the centre."""
BUFFERS = "buffers"
"""Those that are averaged, to and from shard 0."""
STATE = "state:"
"""With a key such as `exp_avg`: a replica's optimizer state, laid out as the weights are."""
EXTRAS = "extras"
"""The rest of that state, as a safetensors file, to and from shard 0."""

ROWS = "rows"
"""Rows of sparse tables; each shard has its own. `rows.py` defines a push's."""
AMENDMENTS = "amendments"
"""`amendments.py` defines it. Shard 0 keeps its whole tensors, and every shard takes its edits."""
KEPT = "kept objects.state"
"""Among a replica's amendments, and never exported: the state of what its loop keeps."""
UNCUT = (BUFFERS, EXTRAS, AMENDMENTS)

FROZEN = "frozen"
"""Never on the stream: in the founder's file, the tensors that are not trained."""

MAX_OUTPUT_BYTES = 2_000_000_000
"""Of `predict`, that a worker may send ahead of one turn."""

RECEIPT = TrainResponse(receipt=Receipt()).SerializeToString()

_DATA_TAG = 0x0A  # field 1, length-delimited

Message = TypeVar("Message", TrainRequest, TrainResponse)


def fragment(part: str, number: int) -> str:
    """The name of one fragment of the weights or of their change."""
    return f"{part}#{number}"


def split_fragment(name: str) -> tuple[str, int | None]:
    """The reverse. Any other name is that of a whole part."""
    match = re.fullmatch(rf"({WEIGHTS}|{CHANGE})#([0-9]{{1,3}})", name)
    return (match[1], int(match[2])) if match else (name, None)


def encode_chunk(chunk: Chunk, data: memoryview) -> bytes:
    """Reads as either message type, since both number these two fields alike."""
    prefix = bytearray([_DATA_TAG])
    length = len(data)
    while length >= 0x80:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    prefix.append(length)
    return b"".join((prefix, data, TrainRequest(chunk=chunk).SerializeToString()))


def encode_part(part: str, data: memoryview | bytes) -> Iterator[bytes]:
    memory = memoryview(data)
    for offset in range(0, len(memory), CHUNK_BYTES):
        yield encode_chunk(Chunk(part=part, offset=offset), memory[offset : offset + CHUNK_BYTES])


def decode(kind: type[Message], frame: bytes) -> tuple[Message, memoryview]:
    """The message, and its `data`. Raises protobuf's DecodeError for anything else."""
    if frame and frame[0] == _DATA_TAG:
        length = 0
        for position, byte in enumerate(frame[1:6]):
            length |= (byte & 0x7F) << (7 * position)
            if byte < 0x80:
                start = position + 2
                if start + length <= len(frame):
                    message = kind.FromString(frame[start + length :])
                    if not message.data:  # in protobuf a repeat of the field would win
                        return message, memoryview(frame)[start : start + length]
                break
    message = kind.FromString(frame)
    return message, memoryview(message.data)
