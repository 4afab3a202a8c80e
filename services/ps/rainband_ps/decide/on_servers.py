"""The run's state on the servers: a checkpoint is a commit, and no worker's weights matter."""

from rainband.v1 import node_pb2
from rainband.v1 import shard_pb2 as pb
from rainband_ps.decide.halt import Halt
from rainband_ps.decide.parts import Rounds
from rainband_ps.decide.run import Run
from rainband_ps.decide.tally import progress_of

_HAND_IN_SECONDS, _HURRIED_SECONDS = 30.0, 10.0
"""For which a generation's end waits for a replica's batch. A transfer gets longer, if it can."""


class ServerSaver:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._unconfirmed: int | None = None

    def confirm(self, commit: int) -> None:
        """The coordinator has that checkpoint."""
        if self._unconfirmed is not None and commit >= self._unconfirmed:
            self._unconfirmed = None

    def save(self, now: float) -> None:
        if self._unconfirmed is None:
            self._unconfirmed = self._commit(pb.Commit.Save(), node_pb2.CheckpointPart())
            self._run.save_timer.restart(self._run.tally.steps, now)

    def save_urgently(self, now: float) -> None:
        if self._run.save_timer.step < self._run.tally.steps:
            self._unconfirmed = None
            self.save(now)

    def end(self, complete: bool, stopped: bool) -> None:
        weights_only = complete and not self._run.plan.spec.checkpoint.resumable
        header = node_pb2.CheckpointPart(last=True, complete=complete, stopped=stopped)
        self._commit(pb.Commit.Save(weights_only=weights_only, is_last=True), header)

    def _commit(self, save: pb.Commit.Save, header: node_pb2.CheckpointPart) -> int:
        run = self._run
        commit, position = run.log.emit(pb.Commit(save=save)), run.position()
        header.progress.CopyFrom(progress_of(run.plan, position))
        run.saves[commit] = header, position
        return commit


class StateOnServers:
    """`parts.State` documents the methods. Those about workers' weights have nothing to do."""

    def __init__(self, run: Run, rounds: Rounds, saver: ServerSaver) -> None:
        self._run, self._rounds, self._saver = run, rounds, saver

    def obey(self, assignment: node_pb2.ShardAssignment) -> None:
        self._saver.confirm(assignment.saved_commit)

    def next_task(self, session: int, now: float) -> pb.Work | None:
        if work := self._rounds.other_task(session, now):
            return work
        return None if self._run.roster.shortfall(now) else self._rounds.lease(session, now)

    def delays(self, halt: Halt, now: float) -> bool:
        """While a replica is about to hand in batches that it has trained."""
        roster, waited = self._run.roster, now - halt.since
        if self._run.plan.mode.sends_gradients:
            return False
        unsent = list(filter(self._rounds.has_unsent, roster.punctual(now)))
        if halt.is_hurried:
            return bool(unsent) and waited < _HURRIED_SECONDS
        return any(waited < _HAND_IN_SECONDS or roster.is_deadline_extended(s, now) for s in unsent)

    def open(self, seat: int, name: str, position_json: str, now: float) -> None:
        pass

    def check_weights(self, session: int, turn: pb.Turn, now: float) -> bool:
        return True

    def hear(self, session: int, turn: pb.Turn, now: float) -> None:
        pass

    def has_right_weights(self, session: int) -> bool:
        return True

    def counted(self, session: int, push: pb.Push, verdict: pb.Verdict.ValueType) -> None:
        pass

    def seal_finished_step(self) -> None:
        pass

    def catch_up(self, session: int) -> pb.CatchUp | None:
        return None

    def review_lead(self, session: int) -> None:
        pass

    def reason(self, now: float) -> str:
        return ""

    def describe(self, report: node_pb2.ShardReport, now: float) -> None:
        pass
