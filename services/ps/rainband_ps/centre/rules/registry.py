"""Each mode's update rule: what a shard does with the pushes that shard 0 accepts."""

from collections.abc import Callable
from typing import Any

from rainband.job.blueprint import Blueprint
from rainband.job.plan import Plan
from rainband.spec import RunSpec
from rainband_ps.centre.rule import Rule
from rainband_ps.centre.rules.averaging import AveragingRule
from rainband_ps.centre.rules.diloco import DilocoRule
from rainband_ps.centre.rules.downpour import DownpourRule
from rainband_ps.centre.rules.elastic import ElasticRule
from rainband_ps.centre.rules.isotropic import IsotropicRule
from rainband_ps.centre.rules.summing import SummingRule
from rainband_ps.centre.rules.synchronous import SynchronousRule
from rainband_ps.centre.weights import Centre

_Maker = Callable[[Any, RunSpec, Blueprint, Centre], Rule]

RULES: dict[str, _Maker] = {
    "synchronous": SynchronousRule,
    "downpour": DownpourRule,
    "elastic": ElasticRule,
    "averaging": AveragingRule,
    "diloco": DilocoRule,
}


def make_rule(plan: Plan, blueprint: Blueprint, centre: Centre) -> Rule:
    kind = RULES[plan.mode.type]
    if plan.mode.workers_step:
        kind = SummingRule
    elif plan.mode.needs_whole_matrices:
        kind = IsotropicRule
    return kind(plan.mode, plan.spec, blueprint, centre)
