"""Whether a run can be given more epochs or steps, and what that does to its schedule."""

import json
from dataclasses import dataclass

from rainband.errors import SpecError, StateError
from rainband.job.blueprint import Blueprint
from rainband.job.plan import Plan
from rainband.spec import Averaging, Diloco, RunSpec
from rainband.spec.limits import check_numbers
from rainband.text import counted
from rainband_coordinator.decide.records import ACTIVE, Run, State


@dataclass(frozen=True)
class Extension:
    spec_json: str
    total_steps: int = 0
    """0 for a run that has yet to see its data."""
    notices: tuple[str, ...] = ()


def extension_of(
    run: Run, blueprint: Blueprint | None, epochs: int | None, max_steps: int | None
) -> Extension:
    """A limit that is not given stays as it is, unless it is what ends the run now."""
    if run.gang:
        raise SpecError(
            f"cannot extend {run.name}: a torchrun script decides its own length; submit it again "
            "with other arguments"
        )
    given = {key: value for key, value in (("epochs", epochs), ("max_steps", max_steps)) if value}
    # Not `RunSpec.replace`, which would also write out the keys that the stored spec leaves out.
    keys = json.loads(run.spec_json) | given
    check_numbers(RunSpec.from_dict(keys).to_dict())
    if blueprint is None:
        _check_state(run)
        return Extension(json.dumps(keys))

    def plan_of(keys: object) -> Plan:
        return Plan(RunSpec.from_dict(keys), blueprint.train_samples, blueprint.eval_samples)

    old = plan_of(json.loads(run.spec_json))
    if plan_of(keys).total_steps <= old.total_steps:
        keys |= {"epochs": epochs, "max_steps": max_steps}
    new = plan_of(keys)
    if new.total_steps >= old.total_steps:
        _check_state(run)
    if new.total_steps == old.total_steps and run.state != State.COMPLETED:
        return Extension(json.dumps(json.loads(run.spec_json) | given), old.total_steps)
    if new.total_steps <= old.total_steps:
        length = " and ".join(f"{key} {value:,}" for key, value in given.items())
        refusal = (
            f"cannot extend {run.name}: it is {counted(old.total_steps, 'step')} long, and with "
            f"{length} it would be {new.total_steps:,}; give a larger epochs or max_steps"
        )
        # What a repeated request gets, if the run has completed again before the repeat.
        raise (StateError if new.total_steps == old.total_steps else SpecError)(refusal)
    if obstacle := _obstacle(run):
        raise StateError(f"cannot extend {run.name}: {obstacle}; {_way_out(run)}")
    notices = _length_notice(old, new), *_schedule_notices(run, blueprint, old, new)
    return Extension(json.dumps(keys), new.total_steps, notices)


def _check_state(run: Run) -> None:
    if run.state in ACTIVE:
        raise StateError(f"cannot extend {run.name}: it is {run.state}; pause it first")
    if run.state == State.STOPPED:
        raise StateError(f"cannot extend {run.name}: it was stopped; {_way_out(run)}")
    if run.sweep_id:
        raise StateError(f"cannot extend {run.name}: it is a trial of a sweep; {_way_out(run)}")


def _obstacle(run: Run) -> str | None:
    progress, is_complete = run.progress, run.state == State.COMPLETED
    if progress.best_step not in (None, progress.total_steps):
        return f"early stopping has ended it with the weights of step {progress.best_step:,}"
    if is_complete and run.spec.early_stopping and progress.steps < progress.total_steps:
        return f"early stopping has ended it at step {progress.steps:,}"
    if is_complete and not run.is_extendable:
        why = "" if run.spec.checkpoint.resumable else ", because checkpoint.resumable is false"
        return f"its last checkpoint has no optimizer state{why}"
    return None


def _way_out(run: Run) -> str:
    return f"to train further, start a new run with --weights run:{run.id}"


def _length_notice(old: Plan, new: Plan) -> str:
    limits = {"epochs": new.spec.epochs, "max_steps": new.spec.max_steps}
    length = ", ".join(f"{key} {value:,}" for key, value in limits.items() if value)
    return f"extended from {old.total_steps:,} to {new.total_steps:,} steps ({length})"


def _schedule_notices(run: Run, blueprint: Blueprint, old: Plan, new: Plan) -> list[str]:
    solver, step, notices = new.spec.solver, run.progress.steps, []
    was, now = (solver.rate_factor(step, plan.total_steps) for plan in (old, new))
    if blueprint.own_scheduler:
        notices.append(
            f"build_scheduler now gets total_steps={new.total_steps:,}, and the rate follows that "
            f"schedule from step {step:,} on"
        )
    elif solver.lr_policy in ("cosine", "poly"):
        notices.append(
            f"the {solver.lr_policy} schedule is stretched to the new length, so at step {step:,} "
            f"the rate goes from {was:.3g} to {now:.3g} times its base"
        )
    elif new.spec.script:
        notices.append("the script's own schedule, if it has one, goes on as it is written")
    else:
        notices.append(f"the {solver.lr_policy or 'fixed'} rate policy goes on as it was")
    is_cut_short = isinstance(new.mode, Averaging) and step % new.mode.sync_freq
    if is_cut_short and step == old.total_steps:
        notices.append(f"the replicas were averaged at step {step:,}, and rounds count from there")
    if isinstance(new.mode, Diloco):
        notices.append("each replica starts from the centre, with a new optimizer")
    return notices
