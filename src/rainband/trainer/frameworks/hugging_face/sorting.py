"""Sorts all that differs from a plain Trainer into what is honoured, harmless or refused.

Whatever is on no list here is refused, such as a setting that a later release has added.
"""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, fields, is_dataclass
from fnmatch import fnmatchcase
from typing import Any

from rainband.spec import RunSpec
from rainband.trainer.frameworks.course import TOGETHER
from rainband.trainer.frameworks.skipping import Skips
from rainband.trainer.frameworks.supplying import overridden, servers_must_step

_HONOURED = """
    per_device_*_batch_size gradient_accumulation_steps num_train_epochs max_steps seed data_seed
    learning_rate weight_decay optim optim_args optim_target_modules adafactor adam_* max_grad_norm
    lr_scheduler_* warmup_* label_smoothing_factor neftune_noise_alpha bf16 gradient_checkpointing*
    activation_checkpointing* torch_compile use_cache do_* eval_strategy eval_steps
    prediction_loss_only include_for_metrics load_best_model_at_end metric_for_best_model
    greater_is_better dataloader_drop_last dataloader_num_workers remove_unused_columns label_names
    train_sampling_strategy group_by_length length_column_name
"""
REPORTING = """
    output_dir overwrite_output_dir logging_* log_* disable_tqdm report_to run_name project
    trackio_* include_num_input_tokens_seen include_tokens_per_second skip_memory_metrics debug
    save_* enable_jit_checkpoint ignore_data_skip restore_callback_states_from_checkpoint
    push_to_hub* hub_* ray_scope
"""
_OF_THE_MACHINE = """
    use_cpu no_cuda use_mps_device _n_gpu local_rank tf32 fp16* bf16_full_eval
    half_precision_backend torch_compile_* torchdynamo torch_empty_cache_steps jit_mode_eval
    use_liger_kernel liger_kernel_config full_determinism auto_find_batch_size dataloader_* ddp_*
    fsdp* parallelism_config accelerator_config average_tokens_across_devices
    eval_accumulation_steps eval_use_gather_object
"""
"""They say where and how exactly the same arithmetic is done."""
_OF_EVALUATIONS = """
    eval_delay eval_on_start batch_eval_metrics eval_do_concat_batches include_inputs_for_metrics
    use_legacy_prediction_loop evaluate _evaluate evaluation_loop prediction_loop
    _maybe_log_save_evaluate _determine_best_metric
"""
"""Settings and methods that only report, unless the evaluations steer the run."""

_CALLED_METHODS = """
    training_step compute_loss* prediction_step get_*_dataloader _get_dataloader _get_*_sampler
    _set_signature_columns_if_needed _remove_unused_columns _get_collator_with_removed_columns
    create_optimizer* create_scheduler get_optimizer_cls_and_kwargs get_decay_parameter_names
    autocast_smart_context_manager _prepare_input* _get_num_items_in_batch call_model_init
    _pad_tensors_to_max_len *_callback _validate_args _build_accelerator_args
    create_accelerator_and_postprocess _move_model_to_device is_*_process_zero
"""
_REPORTING_METHODS = """
    log log_metrics metrics_format save_* _save* _rotate_checkpoints _get_output_dir predict
    _get_learning_rate num_examples num_tokens store_flos floating_point_ops create_model_card
    push_to_hub _push_from_checkpoint init_hf_repo hyperparameter_search _load_from_checkpoint
    _load_optimizer_and_scheduler _load_rng_state
"""

OF_EACH_STEP = (
    "on_step_begin",
    "on_pre_optimizer_step",
    "on_optimizer_step",
    "on_step_end",
    "on_log",
)
_CALLED_EVENTS = {
    *OF_EACH_STEP,
    *("on_train_begin", "on_epoch_begin", "on_epoch_end", "on_evaluate", "on_train_end"),
}
_REPORTING_EVENTS = {"on_init_end", "on_save", "on_push_begin", "on_predict", "on_prediction_step"}
_REPORTING_CALLBACKS = """
    transformers.integrations.integration_utils.* *.DefaultFlowCallback *ProgressCallback
    *.PrinterCallback *.JITCheckpointCallback
"""
"""Of the library's own. The first are those of `report_to`."""


class Sorting:
    def __init__(self, trainer: Any, spec: RunSpec, skips: Skips) -> None:
        self._trainer, self._spec, self._skips, args = trainer, spec, skips, trainer.args
        self.callbacks: list[tuple[Any, dict[str, Any]]] = []
        """The user's own, each with its events."""
        self.early_stopping: Any = None
        self.remarks: list[str] = []
        for callback in trainer.callback_handler.callbacks:
            if not skips.has(type(callback).__name__):
                self._sort_callback(callback)
        self.loads_best = args.load_best_model_at_end and not skips.has("load_best_model_at_end")
        self.is_steered = bool(
            self.early_stopping
            or self.loads_best
            or args.lr_scheduler_type == "reduce_lr_on_plateau"
        )
        """By its evaluations."""
        harmless = "" if self.is_steered else _OF_EVALUATIONS
        for name in _changed(args):
            if not is_among(name, _HONOURED, REPORTING, _OF_THE_MACHINE, harmless):
                skips.require(name, f"the run does not follow the setting {name}")
            elif not is_among(name, _HONOURED):
                skips.has(name)
        # The run has put its own in the place of these two.
        for name in sorted(
            overridden(trainer, ["transformers"]).keys() - {"log", "_prepare_input"}
        ):
            if not is_among(name, _CALLED_METHODS, _REPORTING_METHODS, harmless):
                skips.require(name, f"the run does not call {type(trainer).__name__}.{name}")
        self._check_values()

    def _sort_callback(self, callback: Any) -> None:
        kind, library = type(callback), sys.modules["transformers"]
        bases = [each for each in kind.__mro__ if each.__module__.startswith("transformers.")]
        base = bases[0] if bases else library.TrainerCallback
        events = overridden(callback, ["transformers"])
        events = {k: v for k, v in events.items() if k.startswith("on_")}
        if not bases:  # it has every event, or the Trainer could not have called it
            events = {name: getattr(kind, name) for name in dir(kind) if name.startswith("on_")}
        for name in _REPORTING_EVENTS:
            events.pop(name, None)
        if self._trainer.args.gradient_accumulation_steps == 1:
            events.pop("on_substep_end", None)
        fault = ""
        if kind is library.EarlyStoppingCallback and not self.early_stopping:
            self.early_stopping = callback
        elif is_among(f"{base.__module__}.{base.__name__}", _REPORTING_CALLBACKS):
            if events.keys() - {"on_log"}:
                fault = f"which changes what {base.__name__} does"
        elif base is not library.TrainerCallback:
            fault = f"which is a {base.__name__}"
        elif unknown := sorted(events.keys() - _CALLED_EVENTS):
            fault = f"which has {unknown[0]}"
        elif servers_must_step(self._spec) and events.keys() & set(OF_EACH_STEP):
            fault = f"where the servers take the steps (use {TOGETHER})"
        elif events:
            self.callbacks.append((callback, events))
        if fault:
            name = kind.__name__
            self._skips.require(name, f"the run cannot call the callback {name}, {fault}")

    def _check_values(self) -> None:
        """Of settings that are honoured or harmless at their usual values."""
        trainer, args, require = self._trainer, self._trainer.args, self._skips.require
        if self.early_stopping and self.early_stopping.early_stopping_threshold:
            require(
                "early_stopping_threshold", "early stopping has no early_stopping_threshold here"
            )
        if self.loads_best and args.save_strategy == "steps" and args.save_steps != args.eval_steps:
            require(
                "save_steps",
                "the Trainer would load only a best model that it has saved, and the run keeps the "
                "best of all evaluations (set save_steps to eval_steps)",
            )
        config = args.accelerator_config
        if not config.use_seedable_sampler or config.gradient_accumulation_kwargs:
            require("accelerator_config", "the run does not follow the setting accelerator_config")
        if "schedule_free" in args.optim.value or trainer.optimizer:
            self._skips.has("optimizer.eval")
        if isinstance(trainer.eval_dataset, Mapping) and len(trainer.eval_dataset) > 1:
            first = next(iter(trainer.eval_dataset))
            self.remarks.append(f"of the Trainer's held-out sets, only {first} is used")
        if trainer.compute_metrics and args.batch_eval_metrics:
            self.remarks.append("compute_metrics is not called, because of batch_eval_metrics")


def fault(args: Any) -> str:
    """What no `skip` could mend, since the run cannot do without an optimizer or a schedule."""
    if "layerwise" in (optimizer := args.optim.value) or "lomo" in optimizer:
        return f"optim {optimizer} steps inside one worker's backward pass; choose another"
    if args.lr_scheduler_type == "greedy":
        return "lr_scheduler_type greedy cannot be used; reduce_lr_on_plateau is the nearest"
    return ""


def is_among(name: str, *lists: str) -> bool:
    return any(fnmatchcase(name, pattern) for patterns in lists for pattern in patterns.split())


def _changed(args: Any) -> Iterator[str]:
    """A subclass's own settings are for its own code."""
    for field in fields(sys.modules["transformers"].TrainingArguments):
        value = getattr(args, field.name)
        default = field.default if field.default_factory is MISSING else field.default_factory()
        if is_dataclass(value) and not isinstance(value, type):
            default = type(value)()
        is_off = all(not each or each == "no" for each in (value, default))
        if not (is_off or value == default):
            yield field.name
