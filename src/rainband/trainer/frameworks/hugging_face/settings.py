"""Which of a Trainer's settings become the spec's keys, and what the others do before the loop."""

import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

from torch.utils.data import RandomSampler

from rainband.errors import DataError
from rainband.job.plan import Plan
from rainband.trainer.frameworks.skipping import Skips
from rainband.trainer.frameworks.supplying import overridden
from rainband.trainer.randomness.seeds import derive, seed_all

_NEVER = 10**9


def keys(args: Any, stopping: Any, loads_best: bool) -> dict[str, Any]:
    """`stopping` is the EarlyStoppingCallback, if there is one."""
    found = {
        "max_steps": max(args.max_steps, 0),
        "epochs": math.ceil(args.num_train_epochs) if args.max_steps <= 0 else 0,
        "solver.clip_norm": max(args.max_grad_norm or 0, 0),
        "precision": args.bf16 and "bf16",
        "compile": args.torch_compile,
        "loader_workers": min(args.dataloader_num_workers, 64),
    }
    if (stopping or loads_best) and args.eval_strategy != "no":
        patience = stopping.early_stopping_patience if stopping else _NEVER
        found["early_stopping.metric"] = best_metric(args)
        found["early_stopping.direction"] = "max" if args.greater_is_better else "min"
        found["early_stopping.patience"] = max(patience, 1)
        found["early_stopping.keep"] = "best" if loads_best else "last"
    return {key: value for key, value in found.items() if value}


def keys_in_steps(args: Any, plan: Plan, has_own_epochs: bool) -> dict[str, Any]:
    spec, found = plan.spec, {}
    epochs = args.num_train_epochs
    if epochs % 1 and has_own_epochs:
        found["max_steps"] = math.ceil(epochs * plan.steps_per_epoch)
    if args.eval_strategy == "no":
        if not (spec.early_stopping or spec.solver.plateau):
            found["eval.interval"] = 0
    elif plan.eval_batches:
        every = plan.steps_per_epoch if args.eval_strategy == "epoch" else args.eval_steps
        total = found.get("max_steps", plan.total_steps)
        found["eval.interval"] = math.ceil(every * total if every < 1 else every)
        found["eval.batches"] = plan.eval_batches
    return found


def best_metric(args: Any) -> str:
    return str(args.metric_for_best_model or "loss").removeprefix("eval_")


def schedule(trainer: Any, total_steps: int) -> str:
    """In words. Empty if a subclass makes its own."""
    if any("scheduler" in name for name in overridden(trainer, ["transformers"])):
        return ""
    warmup = trainer.args.get_warmup_steps(total_steps)
    kind: str = trainer.args.lr_scheduler_type.value
    return kind + (f" with a warm-up to step {warmup:,}" if warmup and kind != "constant" else "")


def held_out_loader(trainer: Any) -> Any:
    sets = trainer.eval_dataset
    if isinstance(sets, Mapping):
        return trainer.get_eval_dataloader(next(iter(sets))) if sets else None
    is_own = "get_eval_dataloader" in overridden(trainer, ["transformers"])
    wanted = sets is not None or (is_own and trainer.args.eval_strategy != "no")
    return trainer.get_eval_dataloader() if wanted else None


def is_plain_shuffle(sampler: Any, dataset: Any) -> bool:
    is_random = type(sampler) is RandomSampler and not sampler.replacement
    return is_random and len(sampler) == len(dataset)


def prepare_model(trainer: Any, skips: Skips) -> None:
    """What `train` and `evaluate` do before their loops."""
    args, model = trainer.args, trainer.model
    if args.gradient_checkpointing:
        options = dict(args.gradient_checkpointing_kwargs or {})
        layout = {key: options.pop(key) for key in ("every_n_layers", "offload") if key in options}
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)(options or None, **layout)
    library = sys.modules["transformers"]
    has_tokens = isinstance(
        trainer.processing_class, (library.PreTrainedTokenizerBase, library.ProcessorMixin)
    )
    if has_tokens and hasattr(model, "config"):
        if align := getattr(library.trainer_utils, "align_special_tokens", None):
            align(model, trainer.processing_class)
        else:
            trainer._align_special_tokens()
    lengths = {
        name: getattr(args, f"generation_{name}", None) for name in ("max_length", "num_beams")
    }
    trainer._gen_kwargs = {name: value for name, value in lengths.items() if value is not None}
    if args.neftune_noise_alpha is not None and not skips.has("neftune_noise_alpha"):
        _add_noise(trainer)


def telling_epochs(name: str, seed: int) -> Callable[[Any, int], None]:
    """A recipe's `tell_epoch`. The Trainer calls `set_epoch` once for each."""
    told = None

    def tell_epoch(dataset: Any, epoch: int) -> None:
        nonlocal told
        if epoch != told:
            told, samples = epoch, len(dataset)
            seed_all(derive(seed, "set_epoch", epoch))
            dataset.set_epoch(epoch)
            if len(dataset) != samples:
                raise DataError(
                    f"{name}: set_epoch({epoch}) leaves {len(dataset):,} samples of {samples:,}, "
                    "and a run's epochs have one length; repeat samples to keep that"
                )

    return tell_epoch


def _add_noise(trainer: Any) -> None:
    """NEFTune, which is a hook on the embeddings that acts in train mode."""
    library = sys.modules["transformers"]
    if activate := getattr(library.trainer, "activate_neftune", None):
        activate(trainer.model, trainer.args.neftune_noise_alpha)
    else:
        trainer._activate_neftune(trainer.model)
