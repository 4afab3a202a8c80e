"""What follows from a founder's report: the run's plan, and where its optimizer runs."""

import json

from rainband.job.plan import Plan
from rainband.rpc import decode
from rainband.spec import RunSpec, Synchronous
from rainband.tensors.layout import Layout, byte_size
from rainband.v1.node_pb2 import RunDescription
from rainband_coordinator.decide import first_worker
from rainband_coordinator.decide.cluster import Cluster
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.records import Origin
from rainband_coordinator.decide.scheduler import choose_side


def found(cluster: Cluster, life: Lifecycle, founding: RunDescription, sha256: str) -> None:
    """`sha256` is of the model that the founder uploaded."""
    run, blueprint = life.run, decode.blueprint(founding.blueprint)
    spec = RunSpec.from_json(founding.spec_json) if founding.spec_json else run.spec
    plan = Plan(spec, blueprint.train_samples, blueprint.eval_samples)
    # The spec's rate policy does not reach an optimizer that a script keeps.
    own_schedule = blueprint.own_scheduler or bool(spec.script and blueprint.own_optimizer)
    spec = spec.with_defaults(blueprint.own_optimizer, own_schedule)
    summary = plan.describe()
    if isinstance(spec.mode, Synchronous) and plan.mode.type == "synchronous":
        nodes = run.workers_among(cluster.nodes), cluster.servers
        side, why = choose_side(spec, founding.needs_workers, bool(blueprint.tables), *nodes)
        predates_the_key = "optimizer_on" not in json.loads(run.spec_json)["mode"]
        if predates_the_key and not founding.needs_workers:
            side, why = "servers", "an earlier release stored the run"
        spec = spec.replace({"mode.optimizer_on": side})
        summary += f", with the optimizer on the {side} because {why}"
    origin = Origin(
        model_bytes=Layout(blueprint.parameters).size,
        sha256=sha256,
        table_bytes=sum(map(byte_size, blueprint.tables)),
    )
    first_worker.accept(life, origin, plan.total_steps, spec.to_json())
    for line in (summary, *founding.remarks):
        life.tell("notice", line)
