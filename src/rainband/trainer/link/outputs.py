"""What `predict` gives, which shard 0 gathers so that one worker can score all of it."""

from rainband.rpc.channels import CHUNK_BYTES
from rainband.trainer.link.session import Session
from rainband.v1 import shard_pb2 as pb


def send_outputs(session: Session, data: bytes) -> None:
    """Those of the scores that the next turn will hand in."""
    for start in range(0, len(data), CHUNK_BYTES):
        _ask(session, pb.Outputs(data=data[start : start + CHUNK_BYTES]))


def read_outputs(session: Session, snapshot: int) -> bytes | None:
    """All of an evaluation's. None if another worker has scored them in the meantime."""
    data = bytearray()
    while (reply := _ask(session, pb.Outputs(snapshot=snapshot, offset=len(data)))).outputs:
        data += reply.outputs
    return bytes(data) if reply.HasField("outputs") else None


def _ask(session: Session, outputs: pb.Outputs) -> pb.Reply:
    with session.talking():
        session.shard_0.ask(pb.TrainRequest(outputs=outputs))
        return session.shard_0.reply()
