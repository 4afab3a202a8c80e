"""Changes to `run.files` as messages, on their way to and from shard 0."""

from collections.abc import Iterable, Iterator

from rainband.errors import LimitError
from rainband.job.returned import MAX_RELAYED_BYTES, Change
from rainband.rpc.channels import CHUNK_BYTES
from rainband.v1.shard_pb2 import ChangePiece


def encode(change: Change) -> Iterator[ChangePiece]:
    data = change.data or b""
    for start in range(0, len(data), CHUNK_BYTES):
        yield ChangePiece(data=data[start : start + CHUNK_BYTES])
    yield ChangePiece(name=change.name, history=change.history, is_deleted=change.data is None)


def decode(pieces: Iterable[ChangePiece]) -> Iterator[Change]:
    """One that broke off is left out."""
    data = bytearray()
    for piece in pieces:
        data += piece.data
        if len(data) > MAX_RELAYED_BYTES:
            raise LimitError(f"it is over {MAX_RELAYED_BYTES / 1e6:g} MB")
        if piece.name:
            yield Change(piece.name, dict(piece.history), None if piece.is_deleted else bytes(data))
            data.clear()
