"""Whether a run's code and spec can go on from the checkpoint that `continue_from` names.

Its rates, its length and its code may be new. What gives the checkpoint its meaning may not.
"""

import zlib
from collections.abc import Iterator

from rainband.job.blueprint import Blueprint
from rainband.job.plan import Plan
from rainband.spec import Diloco, RunSpec, Synchronous
from rainband.text import counted, listed
from rainband_coordinator.decide.records import Checkpoint, Heritage, to_remember


def heritage_of(checkpoint: Checkpoint, spec: RunSpec, blueprint: Blueprint) -> Heritage:
    return Heritage(
        checkpoint=checkpoint,
        spec_json=to_remember(spec),
        train_samples=blueprint.train_samples,
        computes_order=blueprint.computes_order,
        optimizers=[optimizer.name for optimizer in blueprint.optimizers],
        trained=_checksum(blueprint),
    )


def with_old_choices(spec: RunSpec, heritage: Heritage, needs_workers: bool) -> RunSpec:
    """What `auto` came to in the old run, since the checkpoint's form follows from that."""
    mode, old = spec.mode, RunSpec.from_json(heritage.spec_json).mode
    if not mode.undecided or mode.type != old.type:
        return spec
    if isinstance(old, Synchronous) and not needs_workers:
        return spec.replace({"mode.optimizer_on": old.optimizer_on})
    if isinstance(mode, Diloco) and isinstance(old, Diloco):
        values = {key: getattr(old, key) for key in ("outer_lr", "outer_momentum")}
        kept = {f"mode.{key}": v for key, v in values.items() if getattr(mode, key) is None}
        if old.outer_step != "mean" or len(kept) == len(values):
            outer_step = "nesterov" if old.outer_step == "auto" else old.outer_step
            return spec.replace(kept | {"mode.outer_step": outer_step})
    return spec


def refusal(heritage: Heritage, spec: RunSpec, blueprint: Blueprint) -> str:
    """Empty if the run can go on from there."""
    reference, step = spec.continue_from or "", heritage.checkpoint.progress.steps
    if changes := list(_changes(heritage, spec, blueprint)):
        what = "; ".join(changes)
        return f"cannot continue from {reference}: {what}. Undo that, or {other_way(reference)}"
    if (total := Plan(spec, blueprint.train_samples).total_steps) <= step:
        return (
            f"cannot continue from {reference}: this run is only {counted(total, 'step')} long, "
            "counted from the old one's start; give a larger --epochs or --max-steps"
        )
    return ""


def other_way(reference: str) -> str:
    return f"start from its weights alone, with --weights run:{reference}"


def _changes(heritage: Heritage, spec: RunSpec, blueprint: Blueprint) -> Iterator[str]:
    old = RunSpec.from_json(heritage.spec_json)
    before = _facts(old, heritage.train_samples, heritage.optimizers)
    now = _facts(spec, blueprint.train_samples, [each.name for each in blueprint.optimizers])
    for name, was in before.items():
        if was is not None and was != now[name]:
            yield f"{name} was {was} and is now {now[name] if now[name] is not None else 'not set'}"
    if heritage.trained != _checksum(blueprint):
        yield "other tensors are trained, or in other groups"


def _facts(spec: RunSpec, samples: int, optimizers: list[str]) -> dict[str, object]:
    stopping = spec.early_stopping
    return {
        "the mode": spec.mode.resolved(1).type,
        "the optimizer's place": "the workers" if spec.mode.workers_step else "the servers",
        "the optimizer": listed(optimizers),
        # Together these number the batches, and so say which samples have been trained on.
        "the number of training samples": samples,
        "batch_size": spec.batch_size,
        "batches_per_step": spec.step_batches,
        "drop_last": spec.drop_last,
        # The checkpoint has the best value so far.
        "early_stopping.metric": stopping and stopping.metric,
        "solver.plateau.metric": spec.solver.plateau and spec.solver.plateau.metric,
    }


def _checksum(blueprint: Blueprint) -> int:
    groups = [group.parameters for each in blueprint.optimizers for group in each.groups]
    tensors = *blueprint.parameters, *blueprint.tables, *blueprint.buffers
    return zlib.crc32(repr([groups, [(t.name, t.dtype, t.shape) for t in tensors]]).encode())
