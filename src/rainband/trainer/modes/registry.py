"""Each mode's worker half: what to do with a batch's gradient, and what to push and pull."""

from collections.abc import Callable
from typing import Any

from rainband.job.plan import Plan
from rainband.trainer.model.replica import Replica
from rainband.trainer.modes.averaging import AveragingExchange
from rainband.trainer.modes.diloco import DilocoExchange
from rainband.trainer.modes.downpour import DownpourExchange
from rainband.trainer.modes.elastic import ElasticExchange
from rainband.trainer.modes.exchange import Exchange
from rainband.trainer.modes.synchronous import SynchronousExchange
from rainband.trainer.optim.solver import Solver

EXCHANGES: dict[str, Callable[[Any, Plan, Replica, Solver], Exchange]] = {
    "synchronous": SynchronousExchange,
    "downpour": DownpourExchange,
    "elastic": ElasticExchange,
    "averaging": AveragingExchange,
    "diloco": DilocoExchange,
}


def make_exchange(plan: Plan, replica: Replica, solver: Solver) -> Exchange:
    return EXCHANGES[plan.mode.type](plan.mode, plan, replica, solver)
