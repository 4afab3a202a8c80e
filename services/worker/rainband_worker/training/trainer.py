"""The trainer, which builds and runs the user's code for one seat in one run."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property, partial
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
from rainband.tensors.flat import DTYPES, bytes_of, stream_file
from rainband.tensors.tensorfile import Entry, read_index
from rainband.text import encodable
from rainband.v1 import node_pb2, run_pb2
from rainband_worker.changes.untrained import install
from rainband_worker.device.device import open_device
from rainband_worker.model.batches import Batches
from rainband_worker.model.fingerprint import Sampling
from rainband_worker.model.inventory import Inventory, averaged_buffers, check_storable, difference
from rainband_worker.model.model_file import ModelFile, users_traceback
from rainband_worker.model.objective import Objective
from rainband_worker.model.recipe import check_recipe, describe_recipe
from rainband_worker.model.seeds import own_generators, seed_all
from rainband_worker.model.solver import Solver
from rainband_worker.model.starting_weights import load_starting_weights
from rainband_worker.model.stepper import Stepper
from rainband_worker.model.train_mode import start_training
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
        self._file = ModelFile.load(settings.folder / PurePath(spec.code_file).name, spec.params)
        self._batches = Batches(self._file, spec)  # it may fork, so before the GPU is opened
        self._spec = spec = self._batches.plan.spec
        self._sampling = Sampling(self._batches)  # the same
        self._device = open_device(settings.device != "cpu" and spec.gpus_per_worker != 0)
        self._objective = Objective(self._file, self._device.torch, spec.precision)
        own_generators.remember()
        self._model, self._remarks = self._build_model()
        check_recipe(self._file, self._model)
        self._model.to(self._device.torch)
        if spec.compile:
            self._model.compile()  # in place, so that the state dict keeps its names
        self._solver = Solver(self._file, self._batches.plan, self._model)
        self._own_loop = self._file.optional("train_loop", "run")
        self._hooks = build_hooks(self._file)
        self._files = RunFiles(
            settings.coordinator, settings.security, feed.current.run_id, lambda: feed.leaving
        )

    def train(self, on_begin: Callable[[], None]) -> NoReturn:
        replica, exchange = self._prepare()
        settings, feed, batches, hooks = self._settings, self._feed, self._batches, self._hooks
        evaluator = Evaluator(replica, batches, self._objective, self._build_another)
        driver: Driver
        if exchange:
            driver = LeaseDriver(settings, feed, exchange, batches, evaluator, hooks)
        else:
            stepper = Stepper(self._solver, replica.parameters)
            driver = StepDriver(
                settings, feed, replica, batches, evaluator, hooks, stepper, self._files
            )
        run = TrainingRun(driver, replica, self._solver, batches.plan, hooks, bool(self._own_loop))
        on_begin()
        try:
            while True:
                run.drive(self._own_loop or partial(built_in_loop, self._objective))
                driver.await_rollback()
        except Exception as error:
            if not driver.is_done:
                if isinstance(driver, StepDriver) and not isinstance(error, ModelError):
                    with suppress(Dismissed, Exception):
                        driver.hand_over()
                raise
            # The model is trained, and failing the run now would only withhold it.
            report = users_traceback(error, self._settings.folder)
            print(f"after the last batch: {report}", flush=True)
            raise Dismissed from None
        finally:
            driver.leave()

    def _build_model(self) -> tuple[nn.Module, list[str]]:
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
        return model, start_training(model)

    def _build_another(self) -> nn.Module:
        """As in a new process, where the model file's own generators would not have moved on."""
        own_generators.follow = False
        try:
            own_generators.rewind()
            model = self._build_model()[0]
            own_generators.find(model)
        finally:
            own_generators.follow = True
        return model

    def _prepare(self) -> tuple[Replica, Exchange | None]:
        """One worker founds the run with the model as it built it; the others adopt that.

        There is no exchange with the optimizer on the workers.
        """
        feed, batches = self._feed, self._batches
        feed.await_approval(*self._sampling.views())
        feed.wait(lambda assignment: assignment.founder or assignment.HasField("blueprint"))
        if not feed.current.HasField("blueprint"):
            self._found()
        spec = RunSpec.from_json(feed.current.spec_json)  # which now says where the optimizer is
        plan = batches.plan = Plan(spec, batches.plan.train_samples, batches.plan.eval_samples)
        blueprint = decode.blueprint(feed.current.blueprint)
        batches.computes_order = blueprint.computes_order
        averaged = {buffer.name for buffer in blueprint.buffers}
        inventory, own = self._take_stock(plan.mode.workers_step, averaged)
        if fault := difference(own, blueprint):
            raise RainbandError(fault)
        if own.frozen_checksum != blueprint.frozen_checksum:
            values = (
                (k, self._read_origin(wire.FROZEN, k, v)) for k, v in inventory.frozen.items()
            )
            install(self._model, values, inventory)
            inventory, own = self._take_stock(plan.mode.workers_step, averaged)
        if plan.mode.workers_step:
            for plane, tensors in (
                (wire.WEIGHTS, inventory.parameters),
                (wire.BUFFERS, inventory.buffers),
            ):
                for name, tensor in tensors.items():
                    tensor.data.copy_(self._read_origin(plane, name, tensor).view(tensor.shape))
        read_origin = partial(self._read_origin, wire.FROZEN)
        replica = Replica(self._model, inventory, own, spec, self._device, read_origin)
        return replica, None if plan.mode.workers_step else make_exchange(
            plan, replica, self._solver
        )

    def _take_stock(self, workers_step: bool, averaged: set[str]) -> tuple[Inventory, Blueprint]:
        plan, winds_up = self._batches.plan, bool(self._own_loop or self._hooks)
        by_rows = plan.mode.sends_gradients and not workers_step
        inventory = Inventory(self._model, self._solver, by_rows, averaged)
        blueprint = inventory.blueprint(plan, self._solver, winds_up)
        return inventory, replace(blueprint, computes_order=self._batches.computes_order)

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
        for name, value in self._model.state_dict().items():
            check_storable(name, value)
        inventory, own = self._take_stock(workers_step, averaged_buffers(self._file, self._model))
        recipe = describe_recipe(self._file, self._model, self._solver, self._spec)
        header = node_pb2.Founding(
            seat=self._feed.current.seat,
            blueprint=run_pb2.Blueprint(**asdict(own)),
            needs_workers=encodable(needs),
            can_step=True,
            keys_json=json.dumps(self._file.keys),
            remarks=[encodable(remark) for remark in (*recipe, *self._remarks)],
        )
        chunks = partial(stream_file, inventory.origin(), {})
        with suppress(StateError):  # our seat was taken away, or this was a repeat
            self._files.upload(node_pb2.UploadHeader(founding=header), chunks)
        self._feed.wait(lambda assignment: assignment.HasField("blueprint"))

    @cached_property
    def _origin(self) -> dict[str, Entry]:
        return read_index(partial(self._files.read, "origin")).entries

    def _read_origin(self, plane: str, name: str, like: Tensor | None = None) -> Tensor:
        """The founder's value."""
        entry = self._origin.get(f"{plane}/{name}")
        if entry is None or (like is not None and entry.size != like.nbytes):
            raise RainbandError(f"build_model gave another {name} than when the run began")
        value = torch.empty(entry.shape, dtype=DTYPES[entry.dtype])
        self._files.read_into("origin", [(entry.offset, bytes_of(value))] if entry.size else [])
        return value
