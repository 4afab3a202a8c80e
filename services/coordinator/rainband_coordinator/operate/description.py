"""What follows from the first worker's report: the run's plan, and what `auto` comes to."""

from rainband.job.plan import Plan
from rainband.rpc import decode
from rainband.spec import Diloco, RunSpec, Synchronous
from rainband.tensors.layout import Layout, byte_size
from rainband.v1.node_pb2 import RunDescription
from rainband_coordinator.decide import first_worker, heritage
from rainband_coordinator.decide.cluster import Cluster
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.records import Failure, Origin
from rainband_coordinator.decide.scheduler import choose_side


def accept_description(
    cluster: Cluster, life: Lifecycle, description: RunDescription, sha256: str
) -> None:
    """`sha256` is of the model that the first worker uploaded."""
    run, blueprint = life.run, decode.blueprint(description.blueprint)
    spec = RunSpec.from_json(description.spec_json) if description.spec_json else run.spec
    plan = Plan(spec, blueprint.train_samples, blueprint.eval_samples)
    # The spec's rate policy does not reach an optimizer that a script keeps.
    own_schedule = blueprint.own_scheduler or bool(spec.script and blueprint.own_optimizer)
    spec = spec.with_defaults(blueprint.own_optimizer, own_schedule)
    summary = plan.describe()
    if run.heritage:
        spec = heritage.with_old_choices(spec, run.heritage, bool(description.needs_workers))
    if isinstance(spec.mode, Synchronous) and plan.mode.type == "synchronous":
        nodes = run.workers_among(cluster.nodes), cluster.servers
        side, why = choose_side(spec, description.needs_workers, bool(blueprint.tables), *nodes)
        spec = spec.replace({"mode.optimizer_on": side})
        summary += f", with the optimizer on the {side} because {why}"
    elif isinstance(spec.mode, Diloco):
        mode, why = spec.mode.decided(spec.workers, plan.total_steps, blueprint.is_adaptive)
        spec = spec.replace({"mode": mode})
        summary += f", with the {mode.outer_step} outer step because {why}"
    if refusal := run.heritage and heritage.refusal(run.heritage, spec, blueprint):
        life.fail(Failure(message=refusal, fatal=True))
        return
    origin = Origin(
        model_bytes=Layout(blueprint.parameters).size,
        sha256=sha256,
        table_bytes=sum(map(byte_size, blueprint.tables)),
        has_eval_data=blueprint.eval_samples > 0,
    )
    first_worker.accept(life, origin, plan.total_steps, spec.to_json())
    for line in (summary, *description.remarks):
        life.tell("notice", line)
