"""What a LightningModule finds as `self.trainer`."""

from collections.abc import Callable, Mapping
from functools import cache
from types import SimpleNamespace
from typing import Any

from rainband.job.plan import Plan
from rainband.trainer.code.in_hand import InHand
from rainband.trainer.frameworks.skipping import Skips

_REPORTING = {
    *("logger", "print", "save_checkpoint", "checkpoint_callback", "checkpoint_callbacks"),
    *("profiler", "progress_bar_metrics"),
}


class Nothing:
    """Stands for what only reports, such as a logger. It is false, and whatever it is asked to do,
    it does nothing."""

    def __getattr__(self, name: str) -> "Nothing":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *_: object, **__: object) -> "Nothing":
        return self

    def __len__(self) -> int:
        return 0


class Standing:
    """Where the run stands. A step counts as one batch, as it does on each process under DDP."""

    # Whichever worker has a batch is the only one to compute it.
    global_rank = local_rank = node_rank = 0
    is_global_zero, sanity_checking, testing, predicting, fast_dev_run = True, *[False] * 4
    datamodule = progress_bar_callback = ckpt_path = None
    num_nodes = accumulate_grad_batches = 1
    limit_train_batches = limit_val_batches = 1.0
    log_dir = default_root_dir = "."
    log_every_n_steps = 50

    def __init__(self, plan: Plan, in_hand: InHand) -> None:
        self._in_hand = in_hand
        self.estimated_stepping_batches = plan.total_steps
        self.num_training_batches = plan.steps_per_epoch
        self.num_val_batches = [plan.eval_batches]
        self.max_epochs = plan.spec.epochs or -(-plan.total_steps // plan.steps_per_epoch)
        self.max_steps = plan.spec.max_steps or -1
        self.world_size = self.num_devices = plan.batches_per_step
        self.gradient_clip_val = plan.spec.solver.clip_norm
        self.global_step = self.current_epoch = self.batch_idx = 0
        self.loggers: list[Any] = []
        self.optimizers: list[Any] = []
        self.lr_scheduler_configs: list[Any] = []
        self.should_stop = False
        self.model: Any = None
        self.read_metrics: Callable[[], Mapping[str, Any]] = dict

    def go_to(self, step: int) -> None:
        self.global_step = step
        self.current_epoch, self.batch_idx = divmod(step, self.num_training_batches)

    @property
    def training(self) -> bool:
        return self._in_hand.eval_batch is None

    @property
    def validating(self) -> bool:
        return not self.training

    @property
    def is_last_batch(self) -> bool:
        return self.batch_idx == self.num_training_batches - 1

    @property
    def lightning_module(self) -> Any:
        return self.model

    @property
    def callback_metrics(self) -> Mapping[str, Any]:
        return self.read_metrics()

    logged_metrics = callback_metrics

    @property
    def strategy(self) -> SimpleNamespace:
        """A validation that gathers from all processes has it all already."""
        strategy = SimpleNamespace(_lightning_optimizers=self.optimizers, barrier=Nothing())
        if self.validating:
            strategy.all_gather = strategy.reduce = strategy.broadcast = lambda own, *_, **__: own
        return strategy


class TrainerStub:
    """Shows the module a `Standing`, and refuses the rest of what Lightning's Trainer has."""

    def __init__(
        self, standing: Standing, skips: Skips, lightning: Any, extras: SimpleNamespace
    ) -> None:
        """`extras` takes the attributes that the user's code makes up."""
        vars(self).update(_standing=standing, _skips=skips, _lightning=lightning, _extras=extras)
        for name in (each.removeprefix("trainer.") for each in skips.names if "." in each):
            if self._is_lightnings(name):
                skips.has(f"trainer.{name}")
        skips.has("trainer.should_stop")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_standing" not in vars(self):
            raise AttributeError(name)
        for holder in (self._standing, self._extras):
            if name in vars(holder) or hasattr(type(holder), name):
                return getattr(holder, name)
        if name in _REPORTING or f"trainer.{name}" in self._skips.names:
            return Nothing()
        if not self._is_lightnings(name):
            raise AttributeError(f"self.trainer has no {name}")
        fault = f"the code reads self.trainer.{name}, which a run does not have"
        raise self._skips.refusal(
            [f"trainer.{name}"], f"{fault} (docs/frameworks.md lists the rest)"
        )

    def __setattr__(self, name: str, value: object) -> None:
        if f"trainer.{name}" in self._skips.names:
            return
        if name == "should_stop":
            self._standing.should_stop = bool(value)
        elif hasattr(self._extras, name) or not self._is_lightnings(name):
            setattr(self._extras, name, value)
        else:
            fault = f"the code sets self.trainer.{name}, and a run follows only its spec"
            raise self._skips.refusal([f"trainer.{name}"], fault)

    def _is_lightnings(self, name: str) -> bool:
        kind = self._lightning.Trainer
        return hasattr(kind, name) or name in vars(self._standing) or name in _members(kind)


@cache
def _members(kind: type) -> frozenset[str]:
    """Many are set only in an instance."""
    return frozenset(vars(kind(barebones=True, accelerator="cpu", devices=1)))
