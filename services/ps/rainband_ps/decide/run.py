"""What shard 0 knows of a run in one generation. All parts of the leader share it."""

from dataclasses import replace

from rainband.errors import StateError
from rainband.job.blueprint import Blueprint
from rainband.job.judging import taken_on
from rainband.job.plan import Plan
from rainband.job.position import RunPosition
from rainband.v1.node_pb2 import CheckpointPart
from rainband.v1.shard_pb2 import Commit
from rainband_ps.decide.asked import AskedEvaluations
from rainband_ps.decide.dispatcher import Dispatcher
from rainband_ps.decide.evaluation import Evaluations
from rainband_ps.decide.lead import Lead
from rainband_ps.decide.ledger import Ledger
from rainband_ps.decide.log import Log
from rainband_ps.decide.pacing import Pacing
from rainband_ps.decide.referee import Referee
from rainband_ps.decide.roster import Member, Roster
from rainband_ps.decide.saving import SaveTimer
from rainband_ps.decide.tally import Tally


class Run:
    def __init__(
        self, plan: Plan, pacing: Pacing, blueprint: Blueprint, position: RunPosition, now: float
    ) -> None:
        self.plan, self.pacing, self.blueprint = plan, pacing, blueprint
        self.log = Log()
        self.ledger = Ledger(plan.total_batches, position.frontier, position.settled)
        self.roster = Roster(plan.spec, gather=position.frontier == 0)
        self.dispatcher = Dispatcher(plan, pacing, self.ledger, self.roster.is_overdue)
        self.referee, self.lead = Referee(self.ledger, self.roster), Lead(self.roster)
        self.tally = Tally(plan, taken_on(plan.spec, blueprint, position))
        self.evaluations = Evaluations(
            plan, self.tally, self.log, self.roster, blueprint.joins_outputs
        )
        self.asked = AskedEvaluations(plan, self.tally, self.roster, blueprint.joins_outputs)
        self.save_timer = SaveTimer(plan.spec.checkpoint.interval, self.tally.steps, now)
        self.version = 0
        """How many updates the weights have had."""
        self.news = 0
        """Rises whenever a turn that is waiting should try again."""
        self.saves: dict[int, tuple[CheckpointPart, RunPosition]] = {}
        """By `Save` commit: what shard 0 adds to that checkpoint, for the caller to take."""
        self._applied = position.frontier, position.settled

    def position(self) -> RunPosition:
        """As of the last update: a round that is still open counts for nothing."""
        frontier, settled = self._applied
        return replace(self.tally.position, frontier=frontier, settled=settled)

    def outputs_of(self, snapshot: int) -> bytes | None:
        """Of an evaluation that has only them left to score."""
        outputs = self.evaluations.outputs_of(snapshot)
        return self.asked.outputs_of(snapshot) if outputs is None else outputs

    def mark_applied(self, ledger: Ledger) -> None:
        """The batches that this ledger has settled have now taken effect."""
        self._applied = ledger.frontier, sorted(ledger.settled)

    def add_session(self, seat: int, name: str, now: float, processes: int = 1) -> int:
        session = self.log.emit(Commit(open=Commit.Open()))
        self.roster.add(session, Member(seat, name, len(self.tally.evaluations), processes), now)
        self.dispatcher.add(session, processes)
        self.news += 1
        return session

    def remove_session(self, session: int) -> None:
        del self.roster.members[session]
        self.dispatcher.remove(session)
        self.log.emit(Commit(close=Commit.Close(session=session)))
        self.news += 1

    def member(self, session: int) -> Member:
        """Raises StateError once the session is closed."""
        if session not in self.roster.members:
            raise StateError(f"session {session} is closed")
        return self.roster.members[session]

    def release(self, session: int) -> None:
        """The session is through with whatever it was given."""
        if self.dispatcher.release(session):
            self.news += 1
