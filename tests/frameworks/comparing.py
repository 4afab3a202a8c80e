"""Holds a run's weights against those that a framework's own loop reaches."""

from types import SimpleNamespace

import torch

from rainband import RunSpec
from rainband.trainer.data.batches import Batches
from rainband.trainer.local import drive_locally
from rainband.trainer.loop import LoopRun
from rainband.trainer.script import run_code
from rainband.trainer.setup import Setup
from tests.support.scripts import as_a_trainer


def train_here(path, **keys):
    """In this process, which has the framework imported already."""
    spec, runs = RunSpec(model=path, **keys), []

    def begin(recipe):
        setup = Setup(recipe, Batches(recipe, spec), has_gpu=False)
        driver = drive_locally(
            setup, lambda: path.parent / "files", on_step=lambda *_: steps.append(1)
        )
        runs.append(LoopRun(driver, setup, "here", "here"))
        return runs[0]

    steps = []
    with as_a_trainer(), torch.random.fork_rng():
        run_code(path, spec, begin)
    model = runs[0].model
    return SimpleNamespace(model=model, state_dict=model.state_dict, steps=len(steps))


def assert_trained_alike(run, before, after, tolerance=1e-4):
    """`before` and `after` are the framework's own state dicts."""
    trained = run.state_dict()
    moved = max((after[name] - before[name]).abs().max().item() for name in trained)
    apart = max((after[name] - trained[name]).abs().max().item() for name in trained)
    print(f"the weights moved by {moved:.2g}, and differ by {apart:.2g}")
    assert moved > 100 * tolerance
    torch.testing.assert_close(
        trained, {name: after[name] for name in trained}, atol=tolerance, rtol=0
    )


def notices_of(run):
    return "\n".join(event.text for event in run.watch() if event.kind == "notice")


def points_of(run, kind):
    return {point.step: point.values for point in run.metrics() if point.kind == kind}
