"""Parameter-server training for plain PyTorch models."""

from importlib import import_module
from typing import TYPE_CHECKING

from rainband.errors import (
    AuthError,
    ForbiddenError,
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
    from rainband.hooks import Hook, TrainingRun, log, prepare
    from rainband.local import LocalCluster
    from rainband.records import (
        Checkpoint,
        Event,
        Machine,
        Mirror,
        ModelInfo,
        Node,
        Point,
        RunInfo,
        RunResult,
        SweepInfo,
        Trial,
        User,
    )
    from rainband.spec import RunSpec
    from rainband.sweep_handle import Sweep
    from rainband.training import train

__all__ = [
    "AuthError",
    "Checkpoint",
    "Client",
    "Event",
    "ForbiddenError",
    "Hook",
    "LimitError",
    "LocalCluster",
    "Machine",
    "Mirror",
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
    "User",
    "WaitTimeoutError",
    "log",
    "prepare",
    "train",
]

# Imported on first use: every service imports this package, and none of them needs the SDK.
# Each name comes from the first of these that has it, so the lighter ones stand first.
_HOMES = ("hooks", "records", "spec", "handle", "sweep_handle", "client", "local", "training")

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name == "data":  # not in __all__, since it imports torch
            return import_module("rainband.data")
        if name not in __all__:
            raise AttributeError(f"module 'rainband' has no attribute {name!r}")
        modules = (import_module(f"rainband.{home}") for home in _HOMES)
        value = globals()[name] = next(vars(each)[name] for each in modules if name in vars(each))
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
