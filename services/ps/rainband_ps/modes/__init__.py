"""Each mode's update rule: what a shard does with the pushes that shard 0 accepts."""

from rainband.job.blueprint import Blueprint
from rainband.job.plan import Plan
from rainband_ps.modes.averaging import AveragingRule
from rainband_ps.modes.downpour import DownpourRule
from rainband_ps.modes.elastic import ElasticRule
from rainband_ps.modes.synchronous import SynchronousRule
from rainband_ps.state.centre import Centre
from rainband_ps.state.rule import Rule


def make_rule(plan: Plan, blueprint: Blueprint, centre: Centre) -> Rule:
    match (mode := plan.mode).type:
        case "synchronous":
            return SynchronousRule(mode, plan.spec.solver, blueprint, centre)
        case "downpour":
            return DownpourRule(mode, blueprint, centre)
        case "elastic":
            return ElasticRule(mode, centre)
        case "averaging":
            return AveragingRule(mode, plan.spec.compression != "none", centre)
