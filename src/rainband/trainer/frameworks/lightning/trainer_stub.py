"""What a LightningModule finds as `self.trainer`."""

from types import SimpleNamespace
from typing import Any

from rainband.job.plan import Plan
from rainband.trainer.code.in_hand import InHand


class TrainerStub:
    """A step counts as one batch, as it does on each process under DDP."""

    # Whichever worker has a batch is the only one to compute it.
    global_rank = local_rank = node_rank = 0
    is_global_zero, sanity_checking, testing, predicting, fast_dev_run = True, *[False] * 4
    logger = datamodule = progress_bar_callback = ckpt_path = None
    num_nodes = accumulate_grad_batches = 1
    limit_train_batches = limit_val_batches = 1.0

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
    def strategy(self) -> SimpleNamespace:
        return SimpleNamespace(_lightning_optimizers=self.optimizers)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"self.trainer has no {name} here, since Rainband runs the loop; docs/frameworks.md "
            "lists what it has"
        )
