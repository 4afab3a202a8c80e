"""Parameter-server training for plain PyTorch models."""

from importlib import import_module
from typing import TYPE_CHECKING

from rainband.errors import (
    AuthError,
    LimitError,
    ModelError,
    NotFoundError,
    RainbandError,
    RunFailedError,
    SpecError,
    StateError,
    UnreachableError,
    WaitTimeoutError,
)

if TYPE_CHECKING:
    from rainband import data as data
    from rainband.client import Client
    from rainband.handle import Run
    from rainband.hooks import Hook, TrainingRun
    from rainband.local import LocalCluster
    from rainband.records import Event, ModelInfo, Node, Point, RunInfo, RunResult, SweepInfo, Trial
    from rainband.spec import RunSpec
    from rainband.sweep_handle import Sweep
    from rainband.training import train

__all__ = [
    "AuthError",
    "Client",
    "Event",
    "Hook",
    "LimitError",
    "LocalCluster",
    "ModelError",
    "ModelInfo",
    "Node",
    "NotFoundError",
    "Point",
    "RainbandError",
    "Run",
    "RunFailedError",
    "RunInfo",
    "RunResult",
    "RunSpec",
    "SpecError",
    "StateError",
    "Sweep",
    "SweepInfo",
    "TrainingRun",
    "Trial",
    "UnreachableError",
    "WaitTimeoutError",
    "train",
]

# Imported on first use: every service imports this package, and none of them needs the SDK.
_HOMES = {
    "Client": "client",
    "Event": "records",
    "Hook": "hooks",
    "LocalCluster": "local",
    "ModelInfo": "records",
    "Node": "records",
    "Point": "records",
    "Run": "handle",
    "RunInfo": "records",
    "RunResult": "records",
    "RunSpec": "spec",
    "Sweep": "sweep_handle",
    "SweepInfo": "records",
    "TrainingRun": "hooks",
    "Trial": "records",
    "train": "training",
}

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name == "data":  # not in __all__, since it imports torch
            return import_module("rainband.data")
        if name not in _HOMES:
            raise AttributeError(f"module 'rainband' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"rainband.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
