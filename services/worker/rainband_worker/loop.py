"""The `run` object that a training loop is written on, and the built-in loop."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rainband.errors import ModelError
from rainband.v1 import shard_pb2 as pb
from rainband_worker.batches import Batches
from rainband_worker.evaluator import Evaluator
from rainband_worker.membership import Membership
from rainband_worker.modes.exchange import Exchange
from rainband_worker.objective import Objective, is_zero, weight_of
from rainband_worker.orders import Dismissed, Orders
from rainband_worker.results import Result
from rainband_worker.session import Session
from rainband_worker.stream import SessionLost


class TrainingRun:
    """Hides evaluation, lost sessions and rollbacks from the loop, which sees only batches."""

    def __init__(
        self,
        exchange: Exchange,
        batches: Batches,
        evaluator: Evaluator,
        membership: Membership,
        orders: Orders,
    ) -> None:
        self._exchange, self._batches, self._evaluator = exchange, batches, evaluator
        self._membership, self._orders = membership, orders
        self._plan = batches.plan
        self._session: Session | None = None
        self._batch: int | None = None
        self._rate = 0.0
        self._threads = torch.get_num_threads()

    @property
    def model(self) -> nn.Module:
        return self._exchange.replica.module

    def batches(self) -> Iterator[Any]:
        """Whatever this worker is given, across all epochs."""
        while session := self._await_batch():
            self._batch = batch = session.leased.popleft()
            if not session.stopwatch.batches:
                session.stopwatch.reset()
            session.stopwatch.batches += 1
            values = self._exchange.solver.values(self._plan.step_of(batch))
            self._rate = values[0].get("lr", 0.0)
            self._exchange.begin(batch, values)
            with session.stopwatch.timing("data"):
                loaded = self._batches.take(batch, [*session.leased, *session.work.upcoming])
                loaded = self._exchange.replica.device.place(loaded)
            yield loaded
            if self._batch is not None:
                raise ModelError("run.step(loss) must be called once for each batch")

    def step(self, loss: Tensor | float, weight: Tensor | float | None = None) -> None:
        """Applies the gradients that are on the model, and clears them."""
        batch, self._batch = self._batch, None
        if batch is None or self._session is None:
            raise ModelError("run.step(loss) must be called once for each batch")
        exchange = self._exchange
        weight = weight_of(weight, len(self._plan.positions(batch)))
        result = Result(
            batch, loss.detach() if isinstance(loss, Tensor) else loss, weight, self._rate
        )
        if is_zero(weight):  # a mean over nothing, which is usually NaN
            exchange.replica.clear_gradients()
        try:
            exchange.absorb(result)
            if self._orders.leaving:
                exchange.hand_in(pb.WANT_UNSPECIFIED)
                raise Dismissed
            if not self._session.leased:
                exchange.hand_in(pb.WANT_WORK)
        except SessionLost as lost:
            self._lose(lost)
        exchange.replica.clear_gradients()

    def backward(self, loss: Tensor) -> None:
        """As `loss.backward()` right before `step`, which lets the push start meanwhile."""
        self._exchange.expect_backward()
        loss.backward()

    def _await_batch(self) -> Session | None:
        """The session, once it has a training batch; None when there are no more."""
        while True:
            if self._orders.leaving and not self._exchange.results:
                self._exchange.settle()
                raise Dismissed
            if (threads := self._orders.current.threads) != self._threads:
                self._threads = threads
                torch.set_num_threads(threads)
            try:
                session = self._session or self._join()
                if session.work.done:
                    self._session = None
                    return None
                if not session.work.HasField("snapshot"):
                    return session
                self._exchange.ask(self._evaluator.score(session))
            except SessionLost as lost:
                self._lose(lost)

    def _join(self) -> Session:
        session = self._session = self._membership.join()
        session.while_waiting = partial(self._prefetch, session)
        self._exchange.join(session)
        self._exchange.replica.shut_out_servers()
        self._exchange.ask()
        return session

    def _prefetch(self, session: Session) -> None:
        with session.stopwatch.timing("data"):
            self._batches.prefetch(session.work.upcoming)

    def _lose(self, lost: SessionLost) -> None:
        self._session = None
        self._membership.lose(lost)


def built_in_loop(run: TrainingRun, objective: Objective) -> None:
    for batch in run.batches():
        loss, weight = objective.loss(run.model, batch)
        if not is_zero(weight_of(weight, 1)):
            run.backward(loss)
        run.step(loss, weight)
