"""`rainband.prepare`: the one call that makes a training script a run."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from rainband.hooks import TrainingRun


def prepare(
    model: "torch.nn.Module",
    train_data: Any,
    eval_data: Any = None,
    collate: Callable[[list[Any]], Any] | None = None,
    keep: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> "TrainingRun":
    """Gives the run, whose `steps()` take the place of the script's loop over its data.

    The data are map-style datasets or DataLoaders. `keep` names the optimizer, and all else that
    lasts from step to step. `keywords` are spec keys, which the spec and flags override; or they
    are a model file's `compute_loss`, `compute_metrics`, `predict`, `score`, `export`,
    `build_sampler` and `averaged_buffers`.

    Under `rainband train --script`, the script runs on every worker. Under plain `python`, it
    trains in this process, with no services.
    """
    # The library never imports a service, but this is the worker's code, run by the script.
    script = import_module("rainband_worker.training.solo").running_script()
    data = {"train_data": train_data, "eval_data": eval_data}
    run: TrainingRun = script.prepare(model, data, keep or {}, {"collate": collate, **keywords})
    return run
