"""What a trainer builds from the user's code, with or without a cluster."""

from collections.abc import Container
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rainband.errors import ModelError
from rainband.hooks import Hook
from rainband.job import sources
from rainband.job.blueprint import Blueprint
from rainband.job.code_checks import SCRIPT_STEPS_ITSELF, Overrides
from rainband.job.plan import Plan
from rainband.spec import Mode, RunSpec
from rainband.spec.code import place_in_bundle
from rainband.spec.limits import check_numbers
from rainband.trainer.code.framework_hook import FrameworkHook
from rainband.trainer.code.objective import Objective
from rainband.trainer.code.recipe import Recipe
from rainband.trainer.data.batches import Batches
from rainband.trainer.description import describe_recipe
from rainband.trainer.device.device import Device, device_of, open_device
from rainband.trainer.frameworks.adapters import complete_recipe
from rainband.trainer.model.inventory import Inventory, check_storable
from rainband.trainer.model.train_mode import start_training
from rainband.trainer.optim.solver import Solver
from rainband.trainer.placement import check_trainable, what_needs_workers
from rainband.trainer.randomness.seeds import own_generators, seed_all
from rainband.trainer.variables.of_hooks import HookedCode, HookVariables


class Setup:
    def __init__(self, recipe: Recipe, batches: Batches, has_gpu: bool) -> None:
        self.recipe, self.batches, spec = recipe, batches, batches.plan.spec
        own_generators.remember()
        # A script has put its model where it wants it.
        device = None if spec.script else open_device(has_gpu and spec.gpus_per_worker != 0)
        self.model, self._remarks = self._build_model()
        self.device: Device = device or device_of(self.model)
        complete_recipe(recipe, self.model, batches)
        self.objective = Objective(
            recipe, self.device.torch, spec.precision, self._repeated, batches.in_hand
        )
        self.model.to(self.device.torch)
        if spec.compile:
            self.model.compile()  # in place, so that the state dict keeps its names
        self.solver = Solver(recipe, batches.plan, self.model)
        self.own_loop = recipe.has_own_loop
        self._users_hooks = _build_hooks(recipe)
        self.hooks = [*recipe.framework_hooks(), *self._users_hooks]
        if self.own_loop or self.hooks:
            batches.expect_changes()
        # The models of transformers and peft write their own files.
        saves_itself = callable(getattr(self.model, "save_pretrained", None))
        self.export = recipe.export or (_save_pretrained if saves_itself else None)

    @property
    def plan(self) -> Plan:
        return self.batches.plan

    def settle(self, spec: RunSpec) -> None:
        """On the spec that the run has, now that all that was open in it has been chosen."""
        self.batches.plan = Plan(spec, self.plan.train_samples, self.plan.eval_samples)
        self.solver.settle(self.plan)

    def build_another(self) -> nn.Module:
        """As in a new process, where the model file's own generators would not have moved on."""
        own_generators.follow = False
        try:
            own_generators.rewind()
            model = self._build_model()[0]
            own_generators.find(model)
        finally:
            own_generators.follow = True
        return model

    def hook_variables(self, framework: FrameworkHook | None) -> HookVariables | None:
        """None if no hook runs between two steps."""
        holders: list[object] = [hook for hook in self._users_hooks if _runs_between_steps(hook)]
        if not (holders or (framework and framework.has_hooks)):
            return None
        spec, opaque = self.plan.spec, [*self.solver.optimizers, *self.solver.schedulers]
        if framework:
            holders, opaque = [*framework.holders, *holders], [*framework.opaque, *opaque]
        depth = len(place_in_bundle(spec.code_file, spec.project).parts)
        code = HookedCode(self.recipe.path.parents[depth - 1], self.model, holders)
        return HookVariables(code, opaque, self.device.torch)

    def what_needs_workers(self) -> str:
        need = what_needs_workers(self.recipe, self.solver, self.hooks, bool(self._users_hooks))
        return need or ("runs in groups of processes" if self.plan.spec.group_size != 1 else "")

    def workers_step(self) -> bool:
        """Whether the spec or the code settles it that they do."""
        mode = self.plan.mode
        is_open = "mode.optimizer_on" in mode.undecided
        return mode.workers_step or bool(is_open and self.what_needs_workers())

    def check(self, mode: Mode, workers_step: bool) -> None:
        """Refuses what a run in this mode could not train as PyTorch would."""
        if self.plan.spec.script and mode.sends_gradients and not workers_step:
            raise ModelError(SCRIPT_STEPS_ITSELF)
        if not workers_step:
            check_trainable(mode, self.solver, self.hooks)
        for name, value in self.model.state_dict().items():
            check_storable(name, value)
        # Elsewhere no worker sees every evaluation in time, so shard 0 must follow them.
        if self.solver.follows_evaluations and (self.plan.spec.solver.plateau or not workers_step):
            self.recipe.keys |= self.solver.plateau_keys()
        spec = self.plan.spec.over(self.recipe.keys)
        check_numbers(spec.to_dict())
        if spec.solver.plateau and not self.plan.eval_samples:
            raise ModelError(f"{self.recipe.name} needs eval_data to lower its rate on a plateau")

    def describe(self) -> list[str]:
        """For the run's first lines."""
        lines = describe_recipe(self.recipe, self.model, self.solver, self.plan.spec)
        return [*lines, *self._remarks]

    def take_stock(
        self, workers_step: bool, averaged: Container[str]
    ) -> tuple[Inventory, Blueprint]:
        plan, winds_up = self.plan, bool(self.own_loop or self.hooks or self.export)
        by_rows = plan.mode.sends_gradients and not workers_step
        inventory = Inventory(self.model, self.solver, by_rows, averaged)
        return inventory, replace(
            inventory.blueprint(plan, self.solver, winds_up),
            own_optimizer=self.solver.own_optimizer or self._keeps_an_optimizer(),
            computes_order=self.batches.computes_order,
            awaits_lead=bool(self.export or self.own_loop or plan.spec.project),
            joins_outputs=self.objective.whole_set is not None,
        )

    def _repeated(self, copies: int) -> Any:
        """`Batches.repeated`, as the loss would be given it."""
        batch = self.device.place(self.batches.repeated(copies))
        for hook in self.hooks:
            replacement = hook.before_batch(batch, self.model)
            batch = batch if replacement is None else replacement
        return batch

    def _keeps_an_optimizer(self) -> bool:
        """In the place of the spec's. A call of `run.keep` is yet to come, so it is read."""
        recipe = self.recipe
        if any(isinstance(each, torch.optim.Optimizer) for each in recipe.kept.values()):
            return True
        with suppress(OSError, SyntaxError, ValueError):  # a notebook has no source to read
            tree = sources.parse(recipe.path, recipe.path.read_bytes())
            return bool(Overrides.of(tree, recipe.is_script).kept)
        return False

    def _build_model(self) -> tuple[nn.Module, list[str]]:
        recipe, spec = self.recipe, self.plan.spec
        torch.manual_seed(spec.seed)
        seed_all(spec.seed)
        model = recipe.build_model()
        if not isinstance(model, nn.Module):
            raise recipe.wrong("build_model", model, "an nn.Module")
        if any(nn.parameter.is_lazy(tensor) for tensor in (*model.parameters(), *model.buffers())):
            where = "before rainband.prepare" if spec.script else "in build_model"
            raise ModelError(
                f"{recipe.name}: the model has lazy modules whose shapes are still unknown; call "
                f"it on a sample batch {where}"
            )
        return model, [] if spec.script else start_training(model)


def _build_hooks(recipe: Recipe) -> list[Hook]:
    hooks = recipe.build_hooks() if recipe.build_hooks else []
    if not isinstance(hooks, list | tuple) or not all(isinstance(hook, Hook) for hook in hooks):
        raise recipe.wrong("build_hooks", hooks, "a list of rainband.Hook objects")
    return list(hooks)


def _runs_between_steps(hook: Hook) -> bool:
    kind = type(hook)
    return kind.after_step is not Hook.after_step or kind.after_eval is not Hook.after_eval


def _save_pretrained(model: Any, folder: Path) -> None:
    model.save_pretrained(folder)
