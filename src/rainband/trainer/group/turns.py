"""The turns of a group's head, which gives its followers a part in every task that it can share."""

from collections.abc import Callable

from rainband.trainer.link.crew import Crew, Order
from rainband.trainer.link.session import Session
from rainband.trainer.turns import Turns
from rainband.v1 import shard_pb2 as pb
from rainband.v1.run_pb2 import Point


class HeadTurns(Turns):
    _asked: pb.AskedEvaluation | None = None

    def share_evaluation(self, asked: pb.AskedEvaluation) -> dict[str, float] | None:
        self._asked = asked
        try:
            metrics = super().share_evaluation(asked)
            work = pb.Work() if metrics is None else pb.Work(metrics=Point(values=metrics))
            order = self._crew.evaluations[asked.key] = Order(pb.Reply(work=work))
            for follower in self._evaluators():
                self._crew.answer(follower, order)
        finally:
            self._asked = None
        return metrics

    @property
    def _crew(self) -> Crew:
        assert self._seat.crew is not None
        return self._seat.crew

    def _join(self) -> Session:
        """Only once all have built the model, or others would wait for its lease meanwhile."""
        self._exchange.start_afresh()
        self._crew.turns()
        return super()._join()

    def _do_task(self, session: Session) -> bool:
        crew = self._crew
        if not self._exchange.is_dealt:
            followers = crew.idle()
            if crew.has_stopped and not self.is_stopping:
                self.is_stopping = True
                self.drop_lease()
            for follower in followers if self.work.HasField("load") else ():
                crew.answer(follower, Order(pb.Reply(work=pb.Work(load=self.work.load))))
        while crew.notes:
            note = crew.notes.pop(0)
            session.note(note.step, list(note.values), list(note.values.values()).copy)
        return super()._do_task(session)

    def _score(
        self, task: pb.Work.Evaluate, score: Callable[[pb.Work.Evaluate], list[pb.Score]]
    ) -> list[pb.Score]:
        """Followers have the same weights only where the workers step together."""
        crew, state = self._crew, self._state
        if not state or self.evaluator.has_outputs:
            return score(task)
        helpers, batches = self._evaluators()[: len(task.batches) - 1], list(task.batches)
        position = pb.CatchUp(position_json=state.position.to_json())
        for number, follower in enumerate(helpers, 1):
            task.batches[:] = batches[number :: len(helpers) + 1]
            crew.answer(follower, Order(pb.Reply(work=pb.Work(evaluate=task), catch_up=position)))
        task.batches[:] = batches[:: len(helpers) + 1]
        scores, turns = score(task), crew.turns()
        return scores + [each for f in helpers if f in turns for each in turns[f].scores.batches]

    def _evaluators(self) -> list[int]:
        """For `run.evaluate()`, those that have come to the same call."""
        if self._exchange.is_dealt:
            return []
        if self._asked is None:
            return self._crew.idle()
        return [each for each, turn in self._crew.turns().items() if turn.asked == self._asked]
