"""What `configure_optimizers` returns, as one optimizer and a scheduler that moves each step."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from rainband.trainer.code.recipe import Recipe
from rainband.trainer.code.refusal import refusal
from rainband.trainer.frameworks.lightning.trainer_stub import Standing


@dataclass(frozen=True, slots=True)
class Config:
    """As Lightning's `LRSchedulerConfig`."""

    scheduler: Any
    interval: str
    frequency: int
    monitor: str | None

    @property
    def is_plateau(self) -> bool:
        return isinstance(self.scheduler, ReduceLROnPlateau)

    def __str__(self) -> str:
        often = f"{self.frequency} {self.interval}s" if self.frequency > 1 else self.interval
        return f"{type(self.scheduler).__name__} every {often}"


def read(recipe: Recipe, result: Any) -> tuple[Optimizer, list[Config]]:
    optimizers, schedulers, monitor = _listed(result), [], None
    if len(optimizers) == 2 and isinstance(optimizers[0], list | tuple):
        optimizers, schedulers = map(_listed, optimizers)
    if len(optimizers) == 1 and isinstance(entry := optimizers[0], Mapping):
        optimizers, monitor = [entry.get("optimizer")], entry.get("monitor")
        schedulers = _listed(entry.get("lr_scheduler"))
    if len(optimizers) != 1 or not isinstance(optimizers[0], Optimizer):
        wanted = "one optimizer, alone or with its schedulers, as for automatic optimization"
        raise recipe.wrong("configure_optimizers", result, wanted)
    return optimizers[0], [_config(recipe, entry, monitor) for entry in schedulers]


def moved(optimizer: Optimizer) -> Optimizer:
    """It was made before the model went to its device, and Adagrad has state from the start."""
    if optimizer.state:
        optimizer.load_state_dict(optimizer.state_dict())
    return optimizer


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _config(recipe: Recipe, entry: Any, monitor: str | None) -> Config:
    keys = entry if isinstance(entry, Mapping) else {"scheduler": entry}
    config = Config(
        keys.get("scheduler"),
        keys.get("interval", "epoch"),
        keys.get("frequency", 1),
        keys.get("monitor", monitor),
    )
    if not all(hasattr(config.scheduler, name) for name in ("step", "state_dict")):
        raise recipe.wrong("configure_optimizers, as a scheduler,", config.scheduler, "a scheduler")
    if config.interval not in ("epoch", "step") or config.frequency < 1:
        fault = 'needs the interval "epoch" or "step", and a frequency of at least 1'
    elif config.is_plateau and not config.monitor:
        fault = "needs a monitor, such as the name of a value that validation_step logs"
    elif keys.get("reduce_on_plateau") and not config.is_plateau:
        fault = "cannot follow a metric; only ReduceLROnPlateau can"
    else:
        return config
    raise refusal(f"{recipe.name}: the {type(config.scheduler).__name__} scheduler {fault}")


class Paced:
    """Steps each scheduler when Lightning would."""

    def __init__(self, module: Any, standing: Standing, configs: list[Config]) -> None:
        self._module, self._standing, self._configs, self._step = module, standing, configs, 0
        self.optimizer = configs[0].scheduler.optimizer

    @property
    def last_epoch(self) -> int:
        """PyTorch's name for a scheduler's count of steps."""
        return self._step

    def step(self) -> None:
        trainer = self._standing
        now = trainer.global_step
        trainer.go_to(self._step)  # which is earlier when a worker catches up
        trainer.global_step = self._step = self._step + 1
        counts = {"step": trainer.batch_idx + 1}
        if trainer.is_last_batch:
            counts["epoch"] = trainer.current_epoch + 1
        for interval, count in counts.items():
            for config in self._configs:
                if config.interval == interval and count % config.frequency == 0:
                    self._module.lr_scheduler_step(config.scheduler, None)
        trainer.go_to(now)

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._step, "each": [c.scheduler.state_dict() for c in self._configs]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._step = state["step"]
        for config, own in zip(self._configs, state["each"], strict=True):
            config.scheduler.load_state_dict(own)
