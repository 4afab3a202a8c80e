"""What in the form does not fit the checkpoint that it goes on from.

The run's first worker has the last word, since only the code shows its tensors and its data. This
finds what the form alone gives away, so that it can be mended before a run has failed.
"""

from collections.abc import Iterator

from rainband.errors import RainbandError
from rainband.job.plan import Plan
from rainband.spec import RunSpec
from rainband.spec.messages import Problem
from rainband.spec.unset import unset_keys
from rainband.text import counted
from rainband_coordinator.console.form_fields import written
from rainband_coordinator.operate.checkpoints import checkpoint_at, run_and_step
from rainband_coordinator.operate.coordinator import Coordinator


def checkpoint_mistakes(coordinator: Coordinator, spec: RunSpec) -> list[Problem]:
    if not spec.continue_from:
        return []
    try:
        return list(_mistakes(coordinator, spec, spec.continue_from))
    except RainbandError as error:
        return [("continue_from", f"cannot continue from {spec.continue_from}: {error}")]


def _mistakes(coordinator: Coordinator, spec: RunSpec, reference: str) -> Iterator[Problem]:
    run, step = run_and_step(coordinator, reference)
    if step is not None:
        checkpoint_at(coordinator, run, step)
    if spec.weights:
        yield "weights", f"the weights come from {reference}; choose none, or empty continue_from"
    if (blueprint := coordinator.blueprint(run)) is None:
        return
    old, unset = run.spec, unset_keys(spec)  # the code may yet set those
    for key, was, now in (
        ("mode.type", old.mode.resolved(1).type, spec.mode.resolved(1).type),
        ("batch_size", old.batch_size, spec.batch_size),
        ("batches_per_step", old.step_batches, spec.batches_per_step),
        ("drop_last", old.drop_last, spec.drop_last),
    ):
        if key not in unset and now not in (None, was):
            yield key, f"{key} must stay {written(was)} to go on from {reference}"
    if step is not None and (spec.epochs or spec.max_steps):
        length = {"epochs": spec.epochs, "max_steps": spec.max_steps}
        if (total := Plan(old.replace(length), blueprint.train_samples).total_steps) <= step:
            key = "max_steps" if total == spec.max_steps else "epochs"
            sentence = f"the run would end after {counted(total, 'step')}, counted from the old "
            yield key, f"{sentence}one's start; make {key} larger to go on from step {step:,}"
