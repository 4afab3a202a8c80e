"""Exchanges that run behind the computing, on a replica that never has to be the centre."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future

from rainband.trainer.link.session import SentTurn, Session
from rainband.trainer.model.replica import Replica
from rainband.trainer.modes.exchange import ReplicaExchange
from rainband.trainer.optim.solver import Solver
from rainband.v1 import shard_pb2 as pb


class BackgroundExchange(ReplicaExchange):
    """A worker that has its next lease already goes on with it while its push is on the way."""

    def __init__(self, replica: Replica, solver: Solver) -> None:
        super().__init__(replica, solver, centre=replica.new_flat())
        self._has_trained = False
        self._behind: Future[pb.Reply] | None = None

    def start_afresh(self) -> None:
        super().start_afresh()
        self.optimizer_state.reset()
        self._has_trained, self._behind = False, None

    def ask(self, session: Session, scores: Sequence[pb.Score] = ()) -> SentTurn:
        into = None if self._has_trained else self.destination
        return session.send_turn(pb.Turn(scores=pb.Scores(batches=scores), want=pb.WANT_WORK), into)

    def last_word(self, session: Session) -> SentTurn:
        self.replica.changes.weights.is_watching = False  # the replica's are not the centre's
        return super().last_word(session)

    def finish(self, session: Session, sent: SentTurn) -> pb.Reply:
        reply = super().finish(session, sent)
        if is_refusal(reply):
            self.optimizer_state.reset()
            self.pull(session)
        return reply

    def _hand_on(
        self,
        session: Session,
        turn: pb.Turn,
        following: pb.Work,
        take: Callable[[pb.Turn], pb.Reply],
    ) -> SentTurn | pb.Work:
        """If training can go on with the `following` lease, `take` gets the turn meanwhile."""
        self._has_trained, self._behind = True, None
        if not following.train.batches or turn.want != pb.WANT_WORK or turn.push.diverged:
            return session.send_turn(turn)
        turn.want, turn.push.keep_leases = pb.WANT_UNSPECIFIED, True
        self._behind = session.in_background(lambda: take(turn))
        return following


def is_refusal(reply: pb.Reply) -> bool:
    """The replica then rests on batches that do not count."""
    return reply.verdict not in (pb.VERDICT_UNSPECIFIED, pb.VERDICT_ACCEPTED)
