"""The runs that these tests disturb, and what must hold when they are over."""

import json

import torch

from tests.chaos.journal import Witnessed, WitnessedCountingTrial
from tests.chaos.rig import MODELS, MODES, Trial
from tests.support.reference import new_model, plain_loop, training_set, unshuffled_steps
from tests.support.waiting import wait_for

PACE = 0.1
STEPS = 400
"""At that pace they outlast a cut and what follows it. The rest of them are hurried through."""
NO_CHECKPOINTS = {"checkpoint": {"interval": 100_000}}
PATIENCE = 150
TOLERANCE = 1e-4


class ClassifyingTrial(Witnessed, Trial):
    """A synchronous run: a script, or a model file with the optimizer on the servers."""

    def __init__(self, rig, folder, is_script, batches, *, workers, params=None, **spec):
        keys = {"workers": workers, "params": {"pace": PACE} | (params or {})}
        keys |= {"mode": MODES["summing" if is_script else "synchronous"]}
        super().__init__(rig, folder, "witnessed_classifier.py", batches, **keys, **spec)
        if is_script:
            script = {"script": MODELS / "witnessed_script.py", "model": None}
            self.spec = self.spec.replace(script | {"args": [json.dumps(dict(self.spec.params))]})

    def check_result(self):
        model = new_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.003, momentum=0.9)
        steps = unshuffled_steps(self.samples, self.spec.workers)
        plain_loop(model, [optimizer], training_set(self.samples), steps)
        weights = self.run.state_dict()
        trained = {name: weights[f"net.{name}"] for name in model.state_dict()}
        torch.testing.assert_close(trained, dict(model.state_dict()), rtol=0, atol=TOLERANCE)


class CountedTrial(WitnessedCountingTrial):
    def check_result(self):
        assert not self.miscounted()


def new_trial(rig, folder, kind, workers=3, steps=STEPS, changes=None, **spec):
    """`kind` is "script", "servers" or one of `MODES`. `changes` are to the spec, by dotted key."""
    spec = NO_CHECKPOINTS | {"workers": workers} | spec
    if kind in MODES:
        trial = CountedTrial(rig, folder, kind, steps * workers, pace=PACE, **spec)
    else:
        trial = ClassifyingTrial(rig, folder, kind == "script", steps * workers, **spec)
    trial.spec = trial.spec.replace(changes or {})
    return trial


def begin(trial):
    """Returns once all of its workers are training, and have some steps to lose."""
    trial.start().open_gate()
    workers = trial.spec.workers
    until(trial, lambda: len({visit.pid for visit in trial.visits()}) >= workers)
    train_on(trial, 20)
    return trial


def until(trial, condition, timeout=PATIENCE):
    """Fails as soon as the run has lost a step, or has ended."""

    def holds():
        trial.check_nothing_lost()
        info = trial.run.last_seen
        assert info.is_active, f"the run is {info.state}: {info.failure}"
        return condition()

    return wait_for(holds, timeout, interval=0.2)


def train_on(trial, steps=10):
    """Until the coordinator has heard of so many more steps than any worker has begun now."""
    begun = max((visit.batch for visit in trial.visits()), default=0) // trial.spec.workers
    until(trial, lambda: trial.run.info().steps > begun + steps)


def conclude(trial):
    (trial.folder / "hurry").touch()
    trial.finish()
    trial.check_nothing_lost()
    trial.check_result()
