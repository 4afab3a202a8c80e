"""Tells frameworks that the ranks are one job, although each of them sees at most one GPU.

Left to themselves, they would refuse that, or let each rank train a model of its own.
"""

import functools
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_LIGHTNING_CONNECTORS = {
    "lightning.pytorch.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "pytorch_lightning.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "lightning.fabric.connector": "_Connector",
    "lightning_fabric.connector": "_Connector",
}


def adapt(size: int, has_gpu: bool) -> None:
    """Before the script imports any. The run has `size` ranks."""
    if size == 1:
        return
    if not has_gpu:  # as `accelerate launch --cpu` does; the transformers Trainer reads it too
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")
    for module, name in _LIGHTNING_CONNECTORS.items():
        sys.meta_path.insert(0, _AfterImport(module, functools.partial(_lend_devices, name, size)))


def _lend_devices(name: str, size: int, module: ModuleType) -> None:
    """Lightning gets as many devices as the script asks for, each of which is this rank's own."""
    connector = getattr(module, name)
    choose = connector._set_parallel_devices_and_init_accelerator

    def lending(self: Any) -> None:
        count = _device_count(self._devices_flag) or max(size // self._num_nodes_flag, 1)
        self._devices_flag = 1
        choose(self)
        self._parallel_devices = self._parallel_devices[:1] * count

    connector._set_parallel_devices_and_init_accelerator = lending


def _device_count(devices: object) -> int | None:
    """None for all that there are."""
    if isinstance(devices, str) and "," in devices:
        devices = [each for each in devices.split(",") if each.strip()]
    if isinstance(devices, int | str):
        return None if str(devices).strip() in ("auto", "-1") else int(devices)
    return len(devices)  # type: ignore[arg-type]


class _AfterImport:
    """To import a framework in advance would cost every other script several seconds."""

    def __init__(self, name: str, act: Callable[[ModuleType], None]) -> None:
        self._name, self._act, self._is_looking = name, act, False

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name != self._name or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_looking = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                self._act(module)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
