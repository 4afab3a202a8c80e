"""The messages of a `Train` stream, written and read without protobuf's copies of their chunks.

On gRPC they are ordinary `TrainRequest` and `TrainResponse` messages. `data` is their first field,
so we can write it straight from a tensor's memory and read it where it arrived. On a lane the data
follows its message, and is read straight into the memory that the message names.
"""

import re
from collections.abc import Callable, Iterator
from typing import TypeVar

from rainband.rpc.channels import CHUNK_BYTES
from rainband.rpc.lane import Lane
from rainband.v1.shard_pb2 import Chunk, Ping, Receipt, TrainRequest, TrainResponse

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
"""Never on the stream: in the first worker's file, the tensors that are not trained."""

MAX_OUTPUT_BYTES = 2_000_000_000
"""Of `predict`, that a worker may send ahead of one turn."""

Message = TypeVar("Message", TrainRequest, TrainResponse)
Chunked = tuple[Chunk, memoryview]
Frame = tuple[bytes, memoryview]
"""A serialized message without its data, and that data."""
Room = Callable[[Chunk, int], memoryview]
"""Gives the memory for that many bytes of a chunk, or raises SpecError."""

NO_DATA = memoryview(b"")
RECEIPT: Frame = TrainResponse(receipt=Receipt()).SerializeToString(), NO_DATA
ECHO: Frame = TrainResponse(ping=Ping()).SerializeToString(), NO_DATA

_DATA_TAG = 0x0A  # field 1, length-delimited
_FRAGMENT = re.compile(rf"({WEIGHTS}|{CHANGE})#([0-9]{{1,3}})")


def fragment(part: str, number: int) -> str:
    """The name of one fragment of the weights or of their change."""
    return f"{part}#{number}"


def split_fragment(name: str) -> tuple[str, int | None]:
    """The reverse. Any other name is that of a whole part."""
    match = _FRAGMENT.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, None)


def cut(part: str, data: memoryview | bytes) -> Iterator[Chunked]:
    memory = memoryview(data)
    for offset in range(0, len(memory), CHUNK_BYTES):
        yield Chunk(part=part, offset=offset), memory[offset : offset + CHUNK_BYTES]


def frame(message: TrainRequest | TrainResponse) -> Frame:
    return message.SerializeToString(), NO_DATA


def chunk_frame(chunked: Chunked) -> Frame:
    """Reads as either message type, since both number their chunk and its data alike."""
    chunk, data = chunked
    return TrainRequest(chunk=chunk).SerializeToString(), data


def encode(message: bytes, data: memoryview) -> bytes:
    """A frame, for gRPC."""
    if not data:
        return message
    prefix, length = bytearray([_DATA_TAG]), len(data)
    while length >= 0x80:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    prefix.append(length)
    return b"".join((prefix, data, message))


def read_encoded(kind: type[Message], encoded: bytes, room: Room) -> tuple[Message, memoryview]:
    """A message from gRPC. A chunk's data has been put into its room, which is given too."""
    message, data = decode(kind, encoded)
    if not (data or message.HasField("chunk")):
        return message, NO_DATA
    memory = room(message.chunk, len(data))
    memory[:] = data
    return message, memory


def read_lane(kind: type[Message], lane: Lane, room: Room) -> tuple[Message, memoryview]:
    """The same, for a lane's next message."""
    encoded, size = lane.read_message()
    message = kind.FromString(encoded)
    if not (size or message.HasField("chunk")):
        return message, NO_DATA
    memory = room(message.chunk, size)
    if size:
        lane.read_data(memory)
    return message, memory


def decode(kind: type[Message], encoded: bytes) -> tuple[Message, memoryview]:
    """The message, and its `data`. Raises protobuf's DecodeError for anything else."""
    if encoded and encoded[0] == _DATA_TAG:
        length = 0
        for position, byte in enumerate(encoded[1:6]):
            length |= (byte & 0x7F) << (7 * position)
            if byte < 0x80:
                start = position + 2
                if start + length <= len(encoded):
                    message = kind.FromString(encoded[start + length :])
                    if not message.data:  # in protobuf a repeat of the field would win
                        return message, memoryview(encoded)[start : start + length]
                break
    message = kind.FromString(encoded)
    return message, memoryview(message.data)
