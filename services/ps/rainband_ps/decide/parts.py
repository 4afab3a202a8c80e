"""The two parts that a leader is given: its rounds, and where the run's state lives."""

from collections.abc import Iterable
from typing import Protocol

from rainband.v1 import node_pb2
from rainband.v1 import shard_pb2 as pb
from rainband_ps.decide.halt import Halt


class Rounds(Protocol):
    """How training batches are leased, and how their pushes become updates."""

    def add(self, session: int) -> None: ...

    def close(self, session: int) -> None:
        """Ends the session."""

    def judge(
        self, session: int, push: pb.Push, has_slot: bool, now: float
    ) -> pb.Verdict.ValueType: ...

    def count(self, session: int, push: pb.Push, verdict: pb.Verdict.ValueType, now: float) -> None:
        """Acts on the verdict. If that completes a round, it commits the update."""

    def measured(self, norm: float, now: float) -> None:
        """The answer to a `Measure` commit, from all shards."""

    def apply_what_is_in(self, now: float) -> None:
        """Before training ends in the middle of a round: the replicas that have been pushed."""

    def other_task(self, session: int, now: float) -> pb.Work | None:
        """`Phases.task`. No round waits for a session that gets one."""

    def lease(self, session: int, now: float, ready: Iterable[int] = ()) -> pb.Work | None:
        """For a session that holds nothing. Those that are `ready` are about to ask too."""

    def lease_ahead(self, session: int, now: float) -> pb.Work | None:
        """A further lease, for a replica whose batches so far can still count."""

    def in_hand(self, session: int) -> int:
        """How many batches it is to hand in next."""

    def has_unsent(self, session: int) -> bool:
        """Whether its worker may have trained something that it has yet to push."""

    def has_closed(self, session: int, round_number: int, now: float) -> bool:
        """Whether a pull of that round's fragments may be answered."""

    def notices(self) -> list[str]: ...


class State(Protocol):
    """All that depends on whether the servers or the workers hold the weights and the optimizer."""

    def obey(self, assignment: node_pb2.ShardAssignment) -> None: ...

    def open(self, seat: int, name: str, position_json: str, now: float) -> None: ...

    def check_weights(self, session: int, turn: pb.Turn, now: float) -> bool:
        """False while the turn must wait, because it is open whose weights are the run's."""

    def hear(self, session: int, turn: pb.Turn, now: float) -> None:
        """Takes in what its worker says of itself."""

    def has_right_weights(self, session: int) -> bool:
        """False if its pushes and scores come from weights that are not the run's."""

    def counted(self, session: int, push: pb.Push, verdict: pb.Verdict.ValueType) -> None: ...

    def seal_finished_step(self) -> None: ...

    def next_task(self, session: int, now: float) -> pb.Work | None:
        """None if the session is to wait."""

    def catch_up(self, session: int) -> pb.CatchUp | None: ...

    def review_lead(self, session: int) -> None:
        """Frees the lead's place if this session would fill it better."""

    def delays(self, halt: Halt, now: float) -> bool:
        """Whether carrying it out now would lose work that is about to come in."""

    def reason(self, now: float) -> str:
        """What the run is waiting for, if that has to do with its state."""

    def describe(self, report: node_pb2.ShardReport, now: float) -> None:
        """Adds to a report that has the leader's own concerns."""
