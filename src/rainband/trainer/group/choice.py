"""Picks a process's exchange: by the run's mode, and by its place in a group if it has one."""

from rainband.job.plan import Plan
from rainband.trainer.group.replica import ReplicaFollower, ReplicaTeam
from rainband.trainer.group.summing import SummingFollower, SummingHead
from rainband.trainer.link.collectives import Collectives
from rainband.trainer.link.crew import Crew
from rainband.trainer.model.replica import Replica
from rainband.trainer.modes.centre import ReplicaExchange
from rainband.trainer.modes.exchange import Exchange
from rainband.trainer.modes.lease_push import LeasePush
from rainband.trainer.modes.registry import EXCHANGES
from rainband.trainer.modes.summing import SummingExchange
from rainband.trainer.optim.stepper import Stepper
from rainband.trainer.state import RunState


def make_exchange(
    plan: Plan, replica: Replica, stepper: Stepper, state: RunState | None, crew: Crew | None
) -> Exchange:
    """There is a `state` where the workers step together."""
    if crew is None:
        if state:
            return SummingExchange(LeasePush(plan, replica), replica, stepper, state)
        return EXCHANGES[plan.mode.type](plan.mode, plan, replica, stepper)
    collectives = Collectives(crew, replica.device)
    if state:
        kind = SummingHead if crew.is_head else SummingFollower
        return kind(plan, replica, stepper, state, collectives)
    team = ReplicaTeam(plan, replica, stepper, collectives)
    if not crew.is_head:
        return ReplicaFollower(plan, replica, stepper, team)
    exchange = make_exchange(plan, replica, stepper, None, None)
    assert isinstance(exchange, ReplicaExchange), "the spec refuses groups in the other modes"
    exchange.team = team
    return exchange
