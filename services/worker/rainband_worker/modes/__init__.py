"""Each mode's worker half: what to do with a batch's gradient, and what to push and pull."""

from rainband.job.plan import Plan
from rainband_worker.model.solver import Solver
from rainband_worker.modes.averaging import AveragingExchange
from rainband_worker.modes.downpour import DownpourExchange
from rainband_worker.modes.elastic import ElasticExchange
from rainband_worker.modes.exchange import Exchange
from rainband_worker.modes.replica import Replica
from rainband_worker.modes.synchronous import SynchronousExchange


def make_exchange(plan: Plan, replica: Replica, solver: Solver) -> Exchange:
    match (mode := plan.mode).type:
        case "synchronous":
            return SynchronousExchange(replica, solver)
        case "downpour":
            return DownpourExchange(mode, plan, replica, solver)
        case "elastic":
            return ElasticExchange(mode, plan.spec.compression == "topk", replica, solver)
        case "averaging":
            return AveragingExchange(mode, plan.spec.compression != "none", replica, solver)
