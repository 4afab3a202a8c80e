"""What the first worker reports about the model and the data. `run.proto` documents each field."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class ParameterGroup:
    parameters: tuple[int, ...]
    values_json: str


@dataclass(frozen=True)
class OptimizerSpec:
    name: str
    groups: tuple[ParameterGroup, ...]


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    parameters: tuple[TensorSpec, ...] = ()
    buffers: tuple[TensorSpec, ...] = ()
    tables: tuple[TensorSpec, ...] = ()
    optimizers: tuple[OptimizerSpec, ...] = ()
    train_samples: int = 0
    eval_samples: int = 0
    frozen_checksum: int = 0
    aliases: Mapping[str, str] = field(default_factory=dict)
    own_optimizer: bool = False
    own_scheduler: bool = False
    winds_up: bool = False
    frozen_bytes: int = 0
    computes_order: bool = False
    awaits_lead: bool = False
    joins_outputs: bool = False

    @property
    def is_adaptive(self) -> bool:
        """Its optimizers divide by the size of past gradients, for which each has an `eps`."""
        groups = [group for optimizer in self.optimizers for group in optimizer.groups]
        return bool(groups) and all("eps" in json.loads(group.values_json) for group in groups)
