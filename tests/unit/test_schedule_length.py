from copy import deepcopy

import pytest
import torch
from torch.optim import lr_scheduler as lr

from rainband.trainer.optim.schedule_length import ScheduleLength

SCHEDULERS = {
    "cosine": lr.CosineAnnealingLR,
    "one cycle": lambda optimizer, total: lr.OneCycleLR(optimizer, 0.1, total),
    "lambda": lambda optimizer, total: lr.LambdaLR(optimizer, lambda step: 1 - step / total),
    "sequential": lambda optimizer, total: lr.SequentialLR(
        optimizer, [lr.LinearLR(optimizer), lr.CosineAnnealingLR(optimizer, total - 3)], [3]
    ),
    "chained": lambda optimizer, total: lr.ChainedScheduler(
        [lr.ExponentialLR(optimizer, 0.9), lr.PolynomialLR(optimizer, total)]
    ),
}


def built(kind, total):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1, momentum=0.9)
    scheduler = SCHEDULERS[kind](optimizer, total)
    return optimizer, scheduler, ScheduleLength([scheduler], total)


def stepped(objects, steps):
    optimizer, scheduler, _ = objects
    values = []
    for _ in range(steps):
        values += [optimizer.param_groups[0][key] for key in ("lr", "momentum")]
        optimizer.step()
        scheduler.step()
    return values


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("kind", SCHEDULERS)
def test_the_state_of_a_shorter_run_leads_into_the_longer_schedule(kind):
    short, extended = built(kind, 10), built(kind, 20)
    stepped(short, 10)
    short[0].param_groups[0]["weight_decay"] = 0.5
    for old, new in zip(short, extended, strict=True):
        new.load_state_dict(deepcopy(old.state_dict()))
    assert stepped(extended, 10) == pytest.approx(stepped(built(kind, 20), 20)[20:])
    assert extended[0].param_groups[0]["weight_decay"] == 0.5
