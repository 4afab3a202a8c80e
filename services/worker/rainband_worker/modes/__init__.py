"""Each mode's worker half: what to do with a batch's gradient, and what to push and pull."""

from collections.abc import Callable
from typing import Any

from rainband.job.plan import Plan
from rainband_worker.model.solver import Solver
from rainband_worker.modes.averaging import AveragingExchange
from rainband_worker.modes.diloco import DilocoExchange
from rainband_worker.modes.downpour import DownpourExchange
from rainband_worker.modes.elastic import ElasticExchange
from rainband_worker.modes.exchange import Exchange
from rainband_worker.modes.replica import Replica
from rainband_worker.modes.synchronous import SynchronousExchange

EXCHANGES: dict[str, Callable[[Any, Plan, Replica, Solver], Exchange]] = {
    "synchronous": SynchronousExchange,
    "downpour": DownpourExchange,
    "elastic": ElasticExchange,
    "averaging": AveragingExchange,
    "diloco": DilocoExchange,
}


def make_exchange(plan: Plan, replica: Replica, solver: Solver) -> Exchange:
    return EXCHANGES[plan.mode.type](plan.mode, plan, replica, solver)
