"""A follower's seat. Its shard 0 is its group's head, and it talks to no server."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from rainband.spec import RunSpec
from rainband.trainer.link.crew import Crew, Dissolved, Order
from rainband.trainer.link.downlink import Destination
from rainband.trainer.link.session import Session
from rainband.trainer.link.streams import Streams
from rainband.trainer.seat import Dismissed, Seat
from rainband.trainer.state import RunState
from rainband.v1 import shard_pb2 as pb


class Head:
    """In the place of the stream to shard 0."""

    def __init__(self, crew: Crew) -> None:
        self._crew = crew
        self.detail: Any = None
        """Of the latest order."""

    def ask(self, request: pb.TrainRequest, into: Destination | None = None) -> None:
        self._crew.send(request.turn)

    def reply(self) -> pb.Reply:
        try:
            order: Order = self._crew.receive()
        except Dissolved:
            raise Dismissed from None
        self.detail = order.detail
        return order.reply


class FollowerSeat(Seat):
    """It is never the lead, and its code ends with the head's, wherever it is waiting by then."""

    def __init__(
        self,
        crew: Crew,
        spec: RunSpec,
        files: Path,
        read_origin: Callable[[str], Tensor],
        load: Callable[[RunState, str], None],
    ) -> None:
        self.crew, self.session = crew, Session(spec, Head(crew), Streams())
        self._files, self._read_origin, self._load = files, read_origin, load

    def read_origin(self, name: str) -> Tensor:
        return self._read_origin(name)

    def is_lead(self, is_done: bool) -> bool:
        return False

    def files(self, is_done: bool) -> Path:
        self._files.mkdir(exist_ok=True)
        return self._files

    def load(self, state: RunState, file: str) -> None:
        self._load(state, file)
