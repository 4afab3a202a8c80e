"""The most memory that a run takes on its servers, counted in copies of its model."""

from rainband.spec import Averaging, Diloco, RunSpec
from rainband_coordinator.decide.records import Origin

_MEANS = 5
"""Of a server that only sums: four that are kept, and the open step's."""
_OPTIMIZER_STATE = 2
"""Adam's."""
_SNAPSHOTS = 3
"""Two for evaluations, and one that has been freed but not yet used again."""
_TABLE_COPIES = 2


def memory_needed(spec: RunSpec, origin: Origin) -> int:
    """On all of its servers together, in bytes."""
    return (
        origin.model_bytes * _copies(spec, origin.has_eval_data)
        + origin.table_bytes * _TABLE_COPIES
    )


def _copies(spec: RunSpec, has_eval_data: bool) -> int:
    mode, workers = spec.mode.resolved(steps_per_epoch=1), spec.workers
    if getattr(mode, "deterministic", False):  # each batch's push is kept until its step is whole
        workers = max(workers, spec.step_batches)
    if mode.workers_step:
        return _MEANS + 2 * workers  # a push is copied aside when its worker makes another
    pushed = 1 + _OPTIMIZER_STATE * (isinstance(mode, Averaging) and mode.sends_updater)
    held = pushed + _OPTIMIZER_STATE * mode.sends_gradients + bool(spec.early_stopping)
    held += isinstance(mode, Averaging | Diloco) and mode.has_velocity
    mirrors = 0 if spec.compression == "none" else workers + 1
    pulls = 2 if mode.has_barriers else workers  # that an update overtakes, and so must copy
    # What it holds is copied for a checkpoint, and the pushes have a mean.
    means = 1 + mode.needs_whole_matrices  # another thread steps by a copy
    return 2 * held + pushed * (workers + means + pulls) + _SNAPSHOTS * has_eval_data + mirrors
