"""The `mode` parameter of SAS's deep learning actions, alone or inside `optimizer`."""

from collections.abc import Mapping
from typing import Any

from rainband.convert.conversion import Conversion
from rainband.spec.modes import MODES, mode_name
from rainband.spec.section import respell

_KEYS = ("type", "alpha", "sync_freq")
_WRAPPERS = ("optimizer", "mode")


def recognizes(data: Mapping[Any, object]) -> bool:
    return not respell(data, (*_KEYS, *_WRAPPERS), "").keys().isdisjoint((*_KEYS, *_WRAPPERS))


def convert(data: Mapping[Any, object]) -> Conversion:
    result, given = Conversion(), dict(data)
    for wrapper in _WRAPPERS:
        if (inner := (around := respell(given, [wrapper], "")).pop(wrapper, None)) is not None:
            result.leave_out(around, "only the mode is converted")
            given = dict(inner) if isinstance(inner, Mapping) else {"type": inner}
    spelled = dict(zip(respell(given, _KEYS, "mode"), given, strict=True))
    name = mode_name(given[spelled.pop("type")] if "type" in spelled else "synchronous")
    own = [key for key in _KEYS if key in spelled and key in MODES[name].model_fields]
    result.keys["mode"] = {"type": name} | {key: given[spelled.pop(key)] for key in own}
    result.leave_out(spelled.values(), f"mode {name} has no such setting here")
    mode = result.validated().keys["mode"]
    if name == "elastic" and not (mode.get("alpha") and mode.get("sync_freq")):
        result.remarks.append(
            "SAS gives no meaning for an alpha or syncFreq of 0, its default; here that is "
            "automatic: 0.9 divided by the live workers, and 8 batches"
        )
    return result
