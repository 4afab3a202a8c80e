"""The trainer, which builds and runs the user's code for one seat in one run."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import PurePath
from typing import NoReturn

import torch
from torch import Tensor, nn

from rainband.errors import ModelError, RainbandError, StateError
from rainband.job.blueprint import Blueprint
from rainband.job.plan import Plan
from rainband.node.attachment import RunFiles
from rainband.rpc import decode
from rainband.spec import RunSpec, Synchronous
from rainband.tensors import wire
from rainband.tensors.flat import bytes_of, stream_file
from rainband.tensors.tensorfile import read_index
from rainband.v1 import node_pb2, run_pb2
from rainband_worker.device.device import open_device
from rainband_worker.model.batches import Batches
from rainband_worker.model.inventory import Inventory, difference
from rainband_worker.model.model_file import ModelFile, users_traceback
from rainband_worker.model.objective import Objective
from rainband_worker.model.recipe import check_recipe, describe_recipe
from rainband_worker.model.seeds import seed_all
from rainband_worker.model.solver import Solver
from rainband_worker.model.starting_weights import load_starting_weights
from rainband_worker.model.stepper import Stepper
from rainband_worker.modes import make_exchange
from rainband_worker.modes.exchange import Exchange
from rainband_worker.modes.replica import Replica
from rainband_worker.training.assignment import AssignmentFeed, Dismissed, Settings
from rainband_worker.training.driver import Driver
from rainband_worker.training.evaluator import Evaluator
from rainband_worker.training.lease_driver import LeaseDriver
from rainband_worker.training.loop import TrainingRun, build_hooks, built_in_loop
from rainband_worker.training.needs import check_trainable, what_needs_workers
from rainband_worker.training.step_driver import StepDriver


class Trainer:
    def __init__(self, settings: Settings, feed: AssignmentFeed) -> None:
        self._settings, self._feed = settings, feed
        self._spec = spec = RunSpec.from_json(feed.current.spec_json)
        torch.set_num_threads(feed.current.threads)
        seed_all(spec.seed)
        self._file = ModelFile(settings.folder / PurePath(spec.model).name, spec.params)
        self._batches = Batches(self._file, spec)  # it may fork, so before the GPU is opened
        self._device = open_device(settings.device != "cpu" and spec.gpus_per_worker != 0)
        self._objective = Objective(self._file, self._device.torch, spec.precision)
        self._model = self._build_model()
        self._solver = Solver(self._file, self._batches.plan, self._model)
        self._own_loop = self._file.optional("train_loop", "run")
        self._hooks = build_hooks(self._file)
        self._files = RunFiles(
            settings.coordinator, settings.security, feed.current.run_id, lambda: feed.leaving
        )

    def train(self) -> NoReturn:
        inventory, replica, exchange = self._prepare()
        settings, feed, batches, hooks = self._settings, self._feed, self._batches, self._hooks
        evaluator = Evaluator(replica, batches, self._objective)
        driver: Driver
        if exchange:
            self._files.close()
            driver = LeaseDriver(settings, feed, exchange, batches, evaluator, hooks)
        else:
            stepper = Stepper(self._solver, replica.parameters)
            driver = StepDriver(
                settings, feed, replica, batches, evaluator, hooks, inventory, stepper, self._files
            )
        run = TrainingRun(driver, replica, self._solver, batches.plan, hooks, bool(self._own_loop))
        try:
            while True:
                run.drive(self._own_loop or partial(built_in_loop, self._objective))
                driver.await_rollback()
        except Exception as error:
            if not driver.is_done:
                raise
            # The model is trained, and failing the run now would only withhold it.
            report = users_traceback(error, self._settings.folder)
            print(f"after the last batch: {report}", flush=True)
            raise Dismissed from None
        finally:
            driver.leave()

    def _build_model(self) -> nn.Module:
        torch.manual_seed(self._spec.seed)
        seed_all(self._spec.seed)
        model = self._file.required("build_model")()
        if not isinstance(model, nn.Module):
            raise self._file.wrong("build_model", model, "an nn.Module")
        if any(nn.parameter.is_lazy(tensor) for tensor in (*model.parameters(), *model.buffers())):
            raise ModelError(
                f"{self._file.name}: the model has lazy modules whose shapes are still unknown; "
                "call it on a sample batch in build_model"
            )
        model.to(self._device.torch).train()
        check_recipe(self._file, model)
        if self._spec.compile:
            model.compile()  # in place, so that the state dict keeps its names
        return model

    def _prepare(self) -> tuple[Inventory, Replica, Exchange | None]:
        """One worker founds the run with the model as it built it; the others adopt that.

        There is no exchange with the optimizer on the workers.
        """
        feed, batches = self._feed, self._batches
        feed.wait(lambda assignment: assignment.founder or assignment.HasField("blueprint"))
        if not feed.current.HasField("blueprint"):
            self._found()
        spec = RunSpec.from_json(feed.current.spec_json)  # which now says where the optimizer is
        plan = batches.plan = Plan(spec, batches.plan.train_samples, batches.plan.eval_samples)
        inventory, own = self._take_stock(plan.mode.workers_step)
        blueprint = decode.blueprint(feed.current.blueprint)
        if fault := difference(own, blueprint):
            raise RainbandError(fault)
        replica = Replica(self._model, inventory, own, spec, self._device)
        if own.frozen_checksum != blueprint.frozen_checksum:
            self._adopt(wire.FROZEN, inventory.frozen)
        if not plan.mode.workers_step:
            return inventory, replica, make_exchange(plan, replica, self._solver)
        self._adopt(wire.WEIGHTS, inventory.parameters)
        self._adopt(wire.BUFFERS, inventory.buffers)
        return inventory, replica, None

    def _take_stock(self, workers_step: bool) -> tuple[Inventory, Blueprint]:
        plan, winds_up = self._batches.plan, bool(self._own_loop or self._hooks)
        by_rows = plan.mode.sends_gradients and not workers_step
        inventory = Inventory(self._model, self._solver, by_rows)
        return inventory, inventory.blueprint(plan, self._solver, winds_up)

    def _found(self) -> None:
        if self._spec.weights:
            name = PurePath(self._spec.weights).name
            load_starting_weights(self._model, self._files.read("weights"), name)
        mode, folder = self._batches.plan.mode, self._settings.folder
        needs = what_needs_workers(self._solver, self._hooks, folder, bool(self._own_loop))
        is_open = isinstance(mode, Synchronous) and mode.optimizer_on == "auto"
        workers_step = mode.workers_step or bool(is_open and needs)
        if not workers_step:  # now, so that a server is not the one to refuse it
            check_trainable(mode, self._solver, self._hooks)
        inventory, own = self._take_stock(workers_step)
        header = node_pb2.Founding(
            seat=self._feed.current.seat,
            blueprint=run_pb2.Blueprint(**asdict(own)),
            needs_workers=needs,
            can_step=True,
            remarks=describe_recipe(self._file, self._model, self._solver, self._spec),
        )
        chunks = partial(stream_file, inventory.origin(), {})
        with suppress(StateError):  # our seat was taken away, or this was a repeat
            self._files.upload(node_pb2.UploadHeader(founding=header), chunks)
        self._feed.wait(lambda assignment: assignment.HasField("blueprint"))

    @torch.no_grad()
    def _adopt(self, plane: str, tensors: Mapping[str, Tensor]) -> None:
        """Gives them the founder's values."""
        entries = read_index(partial(self._files.read, "origin")).entries if tensors else {}
        for name, tensor in tensors.items():
            entry = entries.get(f"{plane}/{name}")
            if entry is None or entry.size != tensor.nbytes:
                raise RainbandError(f"build_model gave another {name} than when the run began")
            copy = torch.empty(tensor.shape, dtype=tensor.dtype)
            self._files.read_into("origin", [(entry.offset, bytes_of(copy))] if entry.size else [])
            tensor.copy_(copy)
