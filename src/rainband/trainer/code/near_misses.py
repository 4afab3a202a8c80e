"""Finds a model file's functions that seem meant for us, under names that we never call."""

import inspect
from collections.abc import Collection, Mapping
from difflib import get_close_matches

from rainband.errors import ModelError
from rainband.spec.messages import fold
from rainband.trainer.code.functions import ARGUMENTS, fault_of, usage
from rainband.trainer.code.source_names import SourceNames

_OTHER_NAMES = {
    "eval_data": (
        *("val_data", "valid_data", "validation_data", "evaluation_data"),
        *("val_dataset", "valid_dataset", "validation_dataset"),
    ),
    "collate": ("collate_fn",),
    "build_sampler": ("build_train_sampler", "build_batch_sampler"),
    "compute_loss": ("training_step",),
    "compute_metrics": ("validation_step",),
    "build_optimizer": ("configure_optimizers", "build_optim"),
    "build_scheduler": ("configure_schedulers", "build_lr_scheduler"),
    "build_hooks": ("build_callbacks",),
    "train_loop": ("training_loop",),
}
"""What other frameworks call our functions. These can hardly mean anything else."""
_DOUBTFUL_NAMES = {
    "eval_data": ("test_data", "val_loader", "val_dataloader"),
    "compute_loss": ("criterion", "loss_fn", "loss_function", "train_step"),
    "build_optimizer": ("get_optimizer", "make_optimizer", "create_optimizer"),
    "build_scheduler": ("get_scheduler", "make_scheduler", "create_scheduler"),
}
"""A file may as well have these for purposes of its own."""
_CLOSE = 0.9
"""In similarity to `compute_loss`, `compute_losses` is above it and `compute_logits` below."""


def check_near_misses(
    source: SourceNames, members: Mapping[str, object], missing: Collection[str]
) -> list[str]:
    """Refuses what can only be meant as a `missing` function. Gives remarks on what may be."""
    sure = {fold(n): ours for ours in _OTHER_NAMES for n in (ours, *_OTHER_NAMES[ours])}
    meanings = sure | {fold(n): ours for ours in _DOUBTFUL_NAMES for n in _DOUBTFUL_NAMES[ours]}
    faults, remarks = [], []
    for name, value in members.items():
        is_function = callable(value) and not inspect.isclass(value)
        if not is_function or name.startswith("_") or name in ARGUMENTS or name in source.used:
            continue
        for match in get_close_matches(fold(name), meanings, n=1, cutoff=_CLOSE):
            if (ours := meanings[match]) not in missing:
                continue
            if match in sure and not fault_of(ours, value) and source.is_unused(name):
                faults.append(f"{name} is never called, so rename it {usage(ours)}")
            else:
                remarks.append(f"the run does not call {name}; if it should, define {usage(ours)}")
    if faults:
        raise ModelError(
            f"{source.path.name}: {'; '.join(faults)}; "
            "begin a name with an underscore to keep a function that is not for the run"
        )
    return remarks
