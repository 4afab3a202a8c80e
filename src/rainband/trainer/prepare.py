"""What `rainband.prepare` reports to: a trainer's script, or else a run in this process."""

import atexit
import secrets
import sys
from functools import partial
from pathlib import Path

from rainband.calls.out_folder import default_folder
from rainband.errors import ModelError
from rainband.job.code_checks import PREPARE_IS_NOT_FOR_TORCHRUN
from rainband.spec import RunSpec
from rainband.trainer.code.recipe import Recipe
from rainband.trainer.data.batches import Batches
from rainband.trainer.local import drive_locally
from rainband.trainer.loop import LoopRun
from rainband.trainer.randomness.seeds import own_generators
from rainband.trainer.script import Script
from rainband.trainer.setup import Setup


def running_script() -> Script:
    """A notebook may train many models, so under plain `python` each call begins a run."""
    if Script.running:
        return Script.running
    if Script.is_for_torchrun:
        raise ModelError(f"the script {PREPARE_IS_NOT_FOR_TORCHRUN}")
    path = Path(getattr(sys.modules["__main__"], "__file__", "script.py")).absolute()
    spec = RunSpec(script=path)
    own_generators.begin(path.parent, is_imported=True)
    return Script(path, spec, partial(_begin, spec))


def _begin(spec: RunSpec, recipe: Recipe) -> LoopRun:
    setup, name = Setup(recipe, Batches(recipe, spec), has_gpu=False), recipe.path.stem
    driver = drive_locally(setup, lambda: default_folder(Path("runs"), name) / "files")
    run = LoopRun(driver, setup, name, secrets.token_hex(6), is_plain=True)
    if setup.export:
        atexit.register(_export_as_left, run)
    return run


def _export_as_left(run: LoopRun) -> None:
    has_crashed = hasattr(sys, "last_value")
    if run.has_begun and not has_crashed:
        run.finish()
