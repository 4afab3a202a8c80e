import math
from copy import deepcopy

import pytest
import torch
from torch.optim import lr_scheduler as lr

from rainband import ModelError, RunSpec
from rainband.job.plan import Plan
from rainband.trainer.optim import schedule_length
from rainband.trainer.optim.schedule_length import ScheduleLength, check_schedule_length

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


def warm_then_linear(optimizer, total):
    warm = total // 10
    return lr.LambdaLR(optimizer, lambda n: min(n / warm, max(total - n, 0) / (total - warm)))


ENDING = SCHEDULERS | {
    "linear": lambda optimizer, total: lr.LinearLR(optimizer, 1, 0.1, total),
    "rising": lambda optimizer, total: lr.LinearLR(optimizer, total_iters=total),
    "polynomial": lambda optimizer, total: lr.PolynomialLR(optimizer, total, 2),
    "warm, then linear": warm_then_linear,
    "root": lambda optimizer, total: lr.LambdaLR(optimizer, lambda n: (1 - n / total) ** 0.9),
}
del ENDING["chained"]
ENDLESS = {
    "stairs": lambda optimizer, total: lr.StepLR(optimizer, total // 2, 0.5),
    "restarts": lambda optimizer, total: lr.CosineAnnealingWarmRestarts(optimizer, total // 2),
    "cyclic": lambda optimizer, total: lr.CyclicLR(optimizer, 0.01, 0.1, total // 4),
    "to a limit": lambda optimizer, total: lr.LambdaLR(
        optimizer, lambda n: 1 + math.exp(-9.1 * n / total)
    ),
}


def check(build, total, samples=40, written=None, **keys):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1, momentum=0.9)
    scheduler = build(optimizer, total)
    stepped((optimizer, scheduler, None), 2)
    before = repr((optimizer.state_dict(), scheduler.state_dict()))
    spec = RunSpec(script="fit.py", batch_size=1, **{"batches_per_step": 4} | keys)
    try:
        check_schedule_length(scheduler, Plan(spec, samples), written)
    finally:
        assert repr((optimizer.state_dict(), scheduler.state_dict())) == before


@pytest.mark.parametrize("samples", [40, 10**8])
@pytest.mark.parametrize("kind", ENDING)
def test_a_schedule_that_was_sized_by_the_batches_is_refused(kind, samples, monkeypatch):
    monkeypatch.setattr(schedule_length, "_MOST_PROBES", 500)
    with pytest.raises(ModelError, match=r"run\.steps_per_epoch in place of len\(loader\)"):
        check(ENDING[kind], 3 * samples, samples, epochs=3)


@pytest.mark.parametrize("batches", [1, 2, 3, 4])
@pytest.mark.parametrize("kind", ENDING | ENDLESS)
def test_a_schedule_that_was_sized_by_the_steps_passes(kind, batches):
    check((ENDING | ENDLESS)[kind], 72 // batches, 36, epochs=2, batches_per_step=batches)


def test_a_run_that_is_shortened_on_purpose_passes():
    check(lr.CosineAnnealingLR, 40, max_steps=10)
    check(lr.CosineAnnealingLR, 40, max_steps=10, epochs=4)
    check(lr.CosineAnnealingLR, 40, epochs=1, written=4)
    check(lr.CosineAnnealingLR, 40, epochs=10, samples=4)  # whose steps are epochs
