"""Runs the user's script as `__main__`, and makes a recipe of what it gives to `prepare`."""

import runpy
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rainband import hooks
from rainband.errors import ModelError
from rainband.spec import RunSpec
from rainband.spec.code import filled_in
from rainband.spec.files import SHORTCUTS
from rainband.spec.scalars import LARGEST_INTEGER
from rainband.trainer.code.exits import explaining_arguments
from rainband.trainer.code.functions import for_recipe
from rainband.trainer.code.recipe import Recipe
from rainband.trainer.code.refusal import refusal
from rainband.trainer.ending import NoResult
from rainband.trainer.frameworks.adapters import read_recipe
from rainband.trainer.loop import LoopRun
from rainband.trainer.model.signs import data_of
from rainband.trainer.optim.groups import parameters_of
from rainband.trainer.randomness.seeds import own_generators, seed_all
from rainband.trainer.variables.scopes import OwnCode

_FUNCTIONS = {
    *("collate", "build_sampler", "averaged_buffers"),
    *("compute_loss", "compute_metrics", "predict", "score", "export"),
}
"""Those of a model file that `prepare` takes too."""


def run_code(path: Path, spec: RunSpec, begin: Callable[[Recipe], LoopRun]) -> None:
    """A script or a model file, to its end. `begin` gives the run, once its parts are known."""
    # A script may give the run's seed itself, which only workers that come later would know here.
    seed_all(0 if spec.script else spec.seed)
    with suppress(NoResult), explaining_arguments(path.name):
        if spec.script:
            Script(path, spec, begin).execute()
        else:
            run = begin(read_recipe(path, spec))
            _seed_from_now_on(run)
            run.go_through()


def run_as_main(path: Path, spec: RunSpec) -> None:
    """As `python` would. It returns if the script exits with status 0."""
    Script.is_for_torchrun = bool(spec.torchrun)
    sys.path.insert(0, str(path.parent))
    sys.argv = [str(path), *filled_in(spec.args or [], spec.params)]
    try:
        runpy.run_path(str(path), run_name="__main__")
    except SystemExit as exit_:
        if exit_.code:
            raise


class Script:
    running: "Script | None" = None
    """The one that this process is running, which `rainband.prepare` reports to."""
    is_for_torchrun = False
    """This process is a rank, and `rainband.prepare` has no place in it."""

    def __init__(self, path: Path, spec: RunSpec, begin: Callable[[Recipe], LoopRun]) -> None:
        self._path, self._spec, self._begin = path, spec, begin
        self._run: LoopRun | None = None

    def execute(self) -> None:
        Script.running, name = self, self._path.name
        try:
            run_as_main(self._path, self._spec)
        finally:
            Script.running = None
        if self._run is None:
            raise refusal(
                f"{name} ended without calling rainband.prepare(model, train_data), so it has no "
                "run to train; call that before the loop, and write the loop on run.steps()"
            )
        if not self._run.has_begun:
            raise ModelError(
                f"{name} ended without going through run.steps(); write its loop as "
                "`for step in run.steps(): for batch in step: step.backward(loss)`"
            )

    def prepare(
        self, model: object, data: Mapping[str, object], keep: object, keywords: Mapping[str, Any]
    ) -> LoopRun:
        if self._run is not None:
            raise ModelError(
                f"{self._path.name} calls rainband.prepare twice, but it is one run of one model; "
                "put several networks into one nn.ModuleDict"
            )
        if not isinstance(model, nn.Module):
            raise ModelError(
                f"rainband.prepare takes an nn.Module, and was given a {type(model).__name__}; "
                "put several networks into one nn.ModuleDict"
            )
        if not (isinstance(keep, Mapping) and all(isinstance(name, str) for name in keep)):
            raise ModelError('keep must be a dict of names and objects, as in {"optimizer": adam}')
        functions = {name: value for name, value in keywords.items() if name in _FUNCTIONS}
        keys = {SHORTCUTS.get(k, k): value for k, value in keywords.items() if k not in _FUNCTIONS}
        train_data, eval_data = data["train_data"], data["eval_data"]
        recipe = Recipe(
            self._path,
            build_model=_Models(model, is_evaluated=eval_data is not None),
            train_data=lambda: train_data,
            eval_data=None if eval_data is None else lambda: eval_data,
            keys={"seed": torch.initial_seed() & LARGEST_INTEGER} | keys,
            is_script=True,
            kept=self._optimizers(model, keys) | dict(keep),
            **for_recipe(self._path.name, functions, deepcopy(dict(self._spec.params))),
        )
        self._run = self._begin(recipe)
        hooks.send_logs_to(self._run.log)
        self._run.keep(**keep)
        _seed_from_now_on(self._run, vars(sys.modules["__main__"]))
        return self._run

    def _optimizers(self, model: nn.Module, keys: Mapping[str, Any]) -> dict[str, object]:
        """Those in the callers' variables, with their schedulers, for the run's description."""
        if self._spec.over(dict(keys)).solver.chosen_keys():
            return {}
        scopes = OwnCode(self._path.parent).scopes().values()
        names = {name: value for scope in scopes for name, value in scope.read().items()}
        own = set(map(id, model.parameters()))
        return {
            name: value
            for name, value in names.items()
            if isinstance(value, LRScheduler)
            or (isinstance(value, Optimizer) and own & set(map(id, parameters_of(value))))
        }


def _seed_from_now_on(*holders: object) -> None:
    """The generators of the model, the optimizer, the hooks and a script's globals."""
    own_generators.find(*holders)
    own_generators.follow = True


class _Models:
    """A script's `build_model`: it gives the script's model, and then a copy as that was at first.

    The copy is for the final evaluation, which gives it values. Until then it borrows the model's.
    """

    def __init__(self, model: nn.Module, is_evaluated: bool) -> None:
        self._models: list[nn.Module | Exception] = [model]
        if is_evaluated:
            shells = {id(p): nn.Parameter(data_of(p), p.requires_grad) for p in model.parameters()}
            try:
                self._models.append(deepcopy(model, shells))
            except Exception as error:
                self._models.append(error)

    def __call__(self) -> nn.Module:
        if isinstance(model := self._models.pop(0), Exception):
            raise model
        return model
