"""Lets a framework's script for one machine run on ranks that share neither devices nor a disk.

Left to themselves, frameworks would refuse that, or leave each rank with a model of its own.
"""

import functools
import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch.distributed as dist

_LIGHTNINGS = (("lightning.pytorch", "lightning.fabric"), ("pytorch_lightning", "lightning_fabric"))


def adapt(size: int, has_gpu: bool) -> None:
    """Once torchrun's variables are set, and before the script. The run has `size` ranks."""
    if size > 1 and not has_gpu:  # as `accelerate launch --cpu` does, for the Trainer too
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")
    changes: dict[str, Callable[[ModuleType], None]] = {"transformers.trainer": _share_best_model}
    for trainer, fabric in _LIGHTNINGS:
        connector = f"{trainer}.trainer.connectors.accelerator_connector"
        changes[connector] = functools.partial(_lend_devices, "_AcceleratorConnector", size)
        changes[f"{fabric}.connector"] = functools.partial(_lend_devices, "_Connector", size)
        changes[f"{trainer}.strategies.ddp"] = _share_checkpoints
        changes[f"{trainer}.callbacks.model_checkpoint"] = _follow_working_folder
    sys.meta_path.insert(0, _AfterImport(changes))


def _lend_devices(name: str, size: int, module: ModuleType) -> None:
    """Lightning gets as many devices as the script asks for, each of which is this rank's own."""
    connector = getattr(module, name)
    choose = connector._set_parallel_devices_and_init_accelerator

    def lending(self: Any) -> None:
        count = _device_count(self._devices_flag) or max(size // self._num_nodes_flag, 1)
        self._devices_flag = int(os.environ["LOCAL_WORLD_SIZE"])
        choose(self)
        self._parallel_devices = [self._parallel_devices[int(os.environ["LOCAL_RANK"])]] * count

    connector._set_parallel_devices_and_init_accelerator = lending


def _device_count(devices: object) -> int | None:
    """None for all that there are."""
    if isinstance(devices, str) and "," in devices:
        devices = [each for each in devices.split(",") if each.strip()]
    if isinstance(devices, int | str):
        return None if str(devices).strip() in ("auto", "-1") else int(devices)
    return len(devices)  # type: ignore[arg-type]


def _share_checkpoints(module: ModuleType) -> None:
    """Lightning loads on all ranks what only rank 0 has saved, as for `test(ckpt_path="best")`."""
    load = module.DDPStrategy.load_checkpoint

    def sharing(self: Any, checkpoint_path: str | Path, *args: Any, **keywords: Any) -> Any:
        path = Path(checkpoint_path)
        data = self.broadcast(path.read_bytes() if self.is_global_zero and path.is_file() else None)
        if self.is_global_zero or data is None:
            return load(self, checkpoint_path, *args, **keywords)
        with tempfile.NamedTemporaryFile() as copy:
            Path(copy.name).write_bytes(data)
            return load(self, copy.name, *args, **keywords)

    module.DDPStrategy.load_checkpoint = sharing


def _follow_working_folder(module: ModuleType) -> None:
    """Each start has another. `ModelCheckpoint` saves full paths, and would forget its best."""
    kind = module.ModelCheckpoint
    save, load = kind.state_dict, kind.load_state_dict

    def saving(self: Any) -> Any:
        return save(self) | {"working_folder": str(Path.cwd())}

    def loading(self: Any, state: dict[str, Any]) -> None:
        old, new = state.get("working_folder"), str(self.dirpath)
        inner = str(state.get("dirpath")).removeprefix(old or "")
        if old and str(state["dirpath"]).startswith(old) and new.endswith(inner):
            state = _moved(state, old, new.removesuffix(inner))
        load(self, state)

    kind.state_dict, kind.load_state_dict = saving, loading


def _moved(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {_moved(key, old, new): _moved(each, old, new) for key, each in value.items()}
    is_inside = isinstance(value, str) and f"{value}/".startswith(f"{old}/")
    return new + value.removeprefix(old) if is_inside else value


def _share_best_model(module: ModuleType) -> None:
    """For `load_best_model_at_end`, with which the other ranks would keep their last weights."""
    load = module.Trainer._load_best_model

    def sharing(self: Any) -> None:
        if self.is_fsdp_enabled or self.is_deepspeed_enabled or not dist.is_initialized():
            load(self)
            return
        if dist.get_rank() == 0:
            load(self)
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            dist.broadcast(tensor.detach(), 0)

    module.Trainer._load_best_model = sharing


class _AfterImport:
    """To import a framework in advance would cost every other script several seconds."""

    def __init__(self, changes: Mapping[str, Callable[[ModuleType], None]]) -> None:
        self._changes, self._sought = changes, set[str]()

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name not in self._changes or name in self._sought:
            return None
        self._sought.add(name)  # so that the search below passes this finder by
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._sought.remove(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                self._changes[name](module)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
