"""Which of a Trainer's settings become the spec's keys, and which the run cannot honour."""

import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

from torch.utils.data import RandomSampler

from rainband.job.plan import Plan
from rainband.spec.messages import listing
from rainband.trainer.frameworks.supplying import overridden

_HONOURED = frozenset(
    """
    per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps
    num_train_epochs max_steps seed data_seed learning_rate weight_decay optim optim_args
    optim_target_modules adafactor adam_beta1 adam_beta2 adam_epsilon max_grad_norm
    lr_scheduler_type lr_scheduler_kwargs warmup_steps warmup_ratio label_smoothing_factor bf16 tf32
    gradient_checkpointing gradient_checkpointing_kwargs activation_checkpointing
    activation_checkpointing_kwargs torch_compile torch_empty_cache_steps use_cache do_train do_eval
    eval_strategy eval_steps prediction_loss_only include_for_metrics load_best_model_at_end
    metric_for_best_model greater_is_better dataloader_drop_last dataloader_num_workers
    dataloader_pin_memory remove_unused_columns label_names train_sampling_strategy group_by_length
    length_column_name log_level
    """.split()  # noqa: SIM905
)
_AS_FILLED_IN: dict[str, tuple[object, ...]] = {
    "output_dir": ("trainer_output", "tmp_trainer"),
    "torch_compile_backend": ("inductor",),
    "report_to": ([],),
}
"""Defaults as `TrainingArguments` rewrites them."""
_DERIVED = ("logging_dir", "local_rank", "fsdp_config", "_n_gpu")
"""Some releases fill these in from other settings, or from the machine."""
_LOOP = frozenset(
    """
    train _inner_training_loop _run_epoch _wrap_model _clip_grad_norm _maybe_log_save_evaluate
    evaluate evaluation_loop predict log save_model _save _save_checkpoint _load_best_model
    """.split()  # noqa: SIM905
)
"""A Trainer's methods whose work the run does in its own way."""
_BUILT_IN_CALLBACKS = (
    "DefaultFlowCallback",
    "ProgressCallback",
    "PrinterCallback",
    "EarlyStoppingCallback",
)
_NEVER = 10**9


def keys(trainer: Any) -> dict[str, Any]:
    args = trainer.args
    found = {
        "max_steps": max(args.max_steps, 0),
        "epochs": math.ceil(args.num_train_epochs) if args.max_steps <= 0 else 0,
        "solver.clip_norm": max(args.max_grad_norm or 0, 0),
        "precision": args.bf16 and "bf16",
        "compile": args.torch_compile,
        "loader_workers": min(args.dataloader_num_workers, 64),
    }
    stopping = _early_stopping(trainer)
    if (stopping or args.load_best_model_at_end) and args.eval_strategy != "no":
        found["early_stopping.metric"] = best_metric(args)
        found["early_stopping.direction"] = "max" if args.greater_is_better else "min"
        found["early_stopping.patience"] = stopping.early_stopping_patience if stopping else _NEVER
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


def fault(trainer: Any) -> str:
    """What would make the run's result another than the Trainer's, if anything."""
    args, optimizer = trainer.args, trainer.args.optim.value
    if "layerwise" in optimizer or "lomo" in optimizer:
        return f"optim {optimizer} steps inside one worker's backward pass; choose another"
    if args.lr_scheduler_type == "greedy":
        return "lr_scheduler_type greedy cannot be used; reduce_lr_on_plateau is the nearest"
    step = overridden(trainer, ["transformers"]).get("training_step")
    if step and {"grad", "step"} & set(getattr(step, "__code__", fault.__code__).co_names):
        return (
            "training_step uses gradients or takes a step, but the backward pass comes after it "
            "here; move that code into a hook from build_hooks"
        )
    return ""


def unhonoured(trainer: Any) -> Iterator[str]:
    args, kind = trainer.args, type(trainer).__name__
    changed = [name for name in _changed(args) if name not in {*_HONOURED, *_DERIVED}]
    if stopping := _early_stopping(trainer):
        changed += ["early_stopping_threshold"] if stopping.early_stopping_threshold else []
    if changed:
        yield f"not honoured, of the Trainer's settings: {listing(changed, 'and')}"
    callbacks = [type(each).__name__ for each in trainer.callback_handler.callbacks]
    if idle := [name for name in callbacks if name not in _BUILT_IN_CALLBACKS]:
        yield f"not honoured, of the Trainer's callbacks: {listing(idle, 'and')}"
    if idle := sorted(_LOOP & overridden(trainer, ["transformers"]).keys()):
        yield f"the run does not call {kind}'s {listing(idle, 'or')}"
    if isinstance(trainer.eval_dataset, Mapping) and len(trainer.eval_dataset) > 1:
        yield f"of the Trainer's held-out sets, only {next(iter(trainer.eval_dataset))} is used"
    if trainer.compute_metrics and args.batch_eval_metrics:
        yield "compute_metrics is not called, because of batch_eval_metrics"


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


def prepare_model(trainer: Any) -> None:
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


def _early_stopping(trainer: Any) -> Any:
    kind = sys.modules["transformers"].EarlyStoppingCallback
    return next((each for each in trainer.callback_handler.callbacks if type(each) is kind), None)


def _changed(args: Any) -> Iterator[str]:
    """A subclass's own settings are for its own code."""
    for field in fields(sys.modules["transformers"].TrainingArguments):
        value = getattr(args, field.name)
        default = field.default if field.default_factory is MISSING else field.default_factory()
        if is_dataclass(value) and not isinstance(value, type):
            default = type(value)()
        is_off = all(not each or each == "no" for each in (value, default))
        if not (is_off or value == default or value in _AS_FILLED_IN.get(field.name, ())):
            yield field.name
