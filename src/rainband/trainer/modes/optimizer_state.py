"""A replica's optimizer state, in the form in which the servers average it.

State with a value for each weight goes in planes that are laid out as the weights are; once it
has been there, the optimizer works on the plane itself. The rest goes in the extras, as tensors
named `parameter/kind/key`. An extra named `has/key` says which parameters use a plane, and
`group number/kind/key` is a number that the optimizer keeps in a group.
"""

from copy import deepcopy
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from rainband.tensors import wire
from rainband.trainer.device.flat import DeviceFlat
from rainband.trainer.link.downlink import Destination
from rainband.trainer.model.replica import Replica
from rainband.trainer.optim.stepper import Stepper

_GROUP = "group "
_NUMBERS = {"bool": (bool, torch.bool), "int": (int, torch.int64), "float": (float, torch.float64)}


class OptimizerState:
    def __init__(self, replica: Replica, stepper: Stepper, pulled: Destination) -> None:
        self._replica, self._stepper, self._pulled = replica, stepper, pulled
        owners = {
            id(parameter): (optimizer, bool(group.get("fused") or group.get("capturable")))
            for optimizer in reversed(stepper.solver.optimizers)
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
        self._owners = [owners[id(parameter)][0] for parameter in replica.parameters]
        self._counts_on_device = [owners[id(parameter)][1] for parameter in replica.parameters]
        self._initial = deepcopy(self._states())  # not empty for Adagrad
        self._views: dict[str, list[Tensor]] = {}
        self.revision = 0
        """Rises whenever anything but a step changes the state."""

    def reset(self) -> None:
        self.revision += 1
        for state, initial in zip(self._states(), deepcopy(self._initial), strict=True):
            state.clear()
            state.update(initial)

    def parts(self) -> dict[str, DeviceFlat | bytes]:
        extras: dict[str, Tensor] = {}
        users: dict[str, list[int]] = {}
        states = self._states()
        for index, parameter in enumerate(self._replica.parameters):
            for key, value in states[index].items():
                if not isinstance(value, Tensor):
                    if number := _NUMBERS.get(kind := type(value).__name__):
                        extras[f"{index}/{kind}/{key}"] = torch.tensor(value, dtype=number[1])
                elif key == "step":  # as an integer it takes the maximum, and stays a count
                    extras[f"{index}/step/{key}"] = value.long().cpu()
                elif (value.shape, value.dtype) == (parameter.shape, parameter.dtype):
                    view = self._plane(key)[1][index]
                    if value is not view:
                        states[index][key] = view.copy_(value)
                    users.setdefault(key, [0] * len(states))[index] = 1
                else:
                    extras[f"{index}/tensor/{key}"] = value.detach().cpu().clone().contiguous()
        for index, key in self._stepper.group_state:
            value = self._stepper.solver.groups[index].get(key)
            if number := _NUMBERS.get(kind := type(value).__name__):
                extras[f"{_GROUP}{index}/{kind}/{key}"] = torch.tensor(value, dtype=number[1])
        parts: dict[str, DeviceFlat | bytes] = {}
        for key, used in users.items():
            flat, views = self._plane(key)
            for view in (view for view, uses in zip(views, used, strict=True) if not uses):
                view.zero_()
            parts[wire.STATE + key] = flat
            extras[f"has/{key}"] = torch.tensor(used, dtype=torch.uint8)
        return parts | ({wire.EXTRAS: safetensors.torch.save(extras)} if extras else {})

    def adopt(self) -> None:
        """Takes on the state that the last pull brought, or a fresh one if it brought none."""
        if (pulled := self._pulled.blobs.pop(wire.EXTRAS, None)) is None:
            self.reset()
            return
        self.revision += 1
        states = self._states()
        for state in states:
            for key in [k for k, v in state.items() if isinstance(v, Tensor | int | float)]:
                del state[key]
        for name, tensor in safetensors.torch.load(bytes(pulled)).items():
            if name.startswith("has/"):
                key = name.removeprefix("has/")
                for index in tensor.nonzero().flatten().tolist():
                    states[index][key] = self._plane(key)[1][index]
                continue
            number, kind, key = name.split("/", 2)
            if number.startswith(_GROUP):
                self._stepper.set_group_state(
                    int(number.removeprefix(_GROUP)), key, _NUMBERS[kind][0](tensor.item())
                )
            elif kind in _NUMBERS:
                states[int(number)][key] = _NUMBERS[kind][0](tensor.item())
            else:
                index = int(number)
                # PyTorch keeps a step count on the host, unless its kernel reads it.
                on_host = kind == "step" and not self._counts_on_device[index]
                value = tensor.float() if kind == "step" else tensor
                states[index][key] = value if on_host else value.to(self._replica.device.torch)

    def _states(self) -> list[dict[str, Any]]:
        pairs = zip(self._owners, self._replica.parameters, strict=True)
        return [optimizer.state[parameter] for optimizer, parameter in pairs]

    def _plane(self, key: str) -> tuple[DeviceFlat, list[Tensor]]:
        flat = self._pulled.flat(wire.STATE + key)
        if key not in self._views:
            self._views[key] = self._replica.views(flat)
        return flat, self._views[key]
