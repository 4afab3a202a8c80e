import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rainband.job.judging import judge
from rainband.job.position import RunPosition
from rainband.spec import RunSpec

VALUES = st.sampled_from([-2.0, -1.0, -0.95, 0.0, 0.95, 1.0, 1.05, 2.0, math.inf, math.nan])


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.lists(VALUES, max_size=20), st.sampled_from(["min", "max"]), *[st.integers(0, 2)] * 2)
def test_a_plateau_is_what_pytorch_takes_for_one(values, direction, patience, cooldown):
    keys = {"factor": 0.5, "patience": patience, "cooldown": cooldown, "threshold": 0.1}
    spec = RunSpec(model="m.py", solver={"plateau": keys | {"direction": direction}})
    optimizer, position = torch.optim.SGD([torch.zeros(1)], 1.0), RunPosition()
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, direction, **keys)
    for step, value in enumerate(values):
        scheduler.step(value)
        judge(spec, position, step, {"loss": value})
        position = RunPosition.from_json(position.to_json())
        assert optimizer.param_groups[0]["lr"] == 0.5**position.rate_drops
