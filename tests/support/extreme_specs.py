"""Valid specs whose numbers are at the ends of their ranges, found from the spec's own fields."""

import re
from contextlib import suppress

from rainband import RunSpec, SpecError
from rainband.spec import Checkpoint, EarlyStopping, Eval, Solver, limits
from rainband.spec.modes import MODES

WHOLE = 0, 1, 2, 64, 100, 1024, 65_536, 2**31, 2**32, 10**12, 2**53 + 1, 2**63 - 1
REAL = 5e-324, 1e-308, 0.25, 1 - 2**-53, 1.0, 3.4e38, 1.7e308
POLICIES = (
    {"lr_policy": "cosine"},
    {"lr_policy": "step", "gamma": 0.5, "step_size": 1},
    {"lr_policy": "inv", "gamma": 0.5, "power": 1},
    {"lr_policy": "sigmoid", "gamma": -1, "step_size": 1},
    {"lr_policy": "multistep", "gamma": 0.5, "step_values": [0, 2**63 - 1]},
)
NUMBERS = {
    f"{section.prefix}.{name}".lstrip("."): REAL if "float" in str(field.annotation) else WHOLE
    for section in (RunSpec, Solver, Eval, Checkpoint, EarlyStopping, *MODES.values())
    for name, field in section.model_fields.items()
    if re.search(r"\b(int|float)\b", str(field.annotation))
}


def extreme_spec(chance, model, but=()):
    """About half of the keys that apply are set: to their highest, their lowest, or between."""
    spec = RunSpec(
        model=model,
        mode=chance.choice(list(MODES)),
        solver={"type": chance.choice(["sgd", "adam", "rmsprop"])} | chance.choice(POLICIES),
        compression=chance.choice(["none", "topk"]),
    )
    for key, sizes in NUMBERS.items():
        if key in but or chance.random() < 0.5:
            continue
        values = sorted({*sizes, *(-size for size in sizes)}, reverse=chance.random() < 0.8)
        if chance.random() < 0.3:
            chance.shuffle(values)
        for value in values:
            with suppress(SpecError):
                changed = spec.replace({key: value})
                limits.check_numbers(changed.to_dict())
                spec = changed
                break
    return spec
