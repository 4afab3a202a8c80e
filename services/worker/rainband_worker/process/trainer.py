"""The trainer, which builds and runs the user's code for one seat in one run."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import PurePath
from typing import NoReturn

import torch
from torch import Tensor

from rainband.errors import ModelError, RainbandError, StateError
from rainband.node.run_files import RunFiles
from rainband.rpc import decode
from rainband.spec import RunSpec
from rainband.tensors import wire
from rainband.tensors.flat import DTYPES, bytes_of, stream_file
from rainband.tensors.tensorfile import Entry, read_index
from rainband.text import encodable
from rainband.trainer.changes.untrained import install
from rainband.trainer.code import workplace
from rainband.trainer.code.model_file import ModelFile, users_traceback
from rainband.trainer.data.data_view import Sampling
from rainband.trainer.driver import Driver, Seat
from rainband.trainer.lease_driver import LeaseDriver
from rainband.trainer.link.heartbeat import Heartbeat
from rainband.trainer.loop import TrainingRun
from rainband.trainer.model.inventory import averaged_buffers, difference
from rainband.trainer.model.replica import Replica
from rainband.trainer.model.starting_weights import load_starting_weights
from rainband.trainer.replica_driver import ReplicaDriver
from rainband.trainer.script import run_code
from rainband.trainer.setup import Setup, open_data
from rainband.trainer.step_driver import StepDriver
from rainband.v1 import node_pb2, run_pb2
from rainband_worker.process.assignment import AssignmentFeed, Dismissed, Settings

_SHAPE_THE_DATA = ("seed", "shuffle", "drop_last", "batch_size", "micro_batch_size", "precision")


class Trainer:
    def __init__(
        self, settings: Settings, feed: AssignmentFeed, on_begin: Callable[[], None]
    ) -> None:
        self._settings, self._feed, self._on_begin = settings, feed, on_begin
        self._spec = RunSpec.from_json(feed.current.spec_json)
        self._driver: Driver | None = None
        self._run: TrainingRun | None = None
        self._heartbeat = Heartbeat(settings.security, lambda: feed.current)

    def train(self) -> NoReturn:
        torch.set_num_threads(self._feed.current.threads)
        try:
            self._run_code()
            assert self._driver is not None
            assert self._run is not None
            self._run.finish()
            self._driver.wind_up()
        finally:
            self._heartbeat.stop()
            if self._driver:
                self._driver.close()
        raise Dismissed

    def _run_code(self) -> None:
        folder = self._settings.folder
        try:
            run_code(workplace.enter(folder, self._spec), self._spec, self._begin)
        except (Exception, SystemExit) as error:
            if not (self._driver and self._driver.is_done):
                if isinstance(self._driver, StepDriver) and not isinstance(error, ModelError):
                    with suppress(Dismissed, Exception):
                        self._driver.hand_over()
                raise
            # The model is trained, and failing the run now would only withhold it.
            print(f"after the last batch: {users_traceback(error, folder)}", flush=True)

    def _begin(self, file: ModelFile) -> TrainingRun:
        settings, feed = self._settings, self._feed
        batches = open_data(file, self._spec)
        sampling = Sampling(batches)  # it forks too
        setup = Setup(file, batches, has_gpu=settings.device != "cpu")
        feed.await_approval(*sampling.views())
        self._heartbeat.start(partial(self._awaits_link, self._files))
        replica = self._join(setup)
        mode = setup.plan.mode
        kind = StepDriver if mode.workers_step else LeaseDriver
        kind = kind if mode.sends_gradients else ReplicaDriver
        self._driver = kind(Seat(settings, feed, self._files), setup, replica)
        names = feed.current.run_name, feed.current.run_id
        self._run = TrainingRun(self._driver, setup, replica, *names)
        self._on_begin()
        return self._run

    def _awaits_link(self, files: RunFiles) -> bool:
        return files.is_transferring or bool(self._driver and self._driver.awaits_servers)

    def _join(self, setup: Setup) -> Replica:
        """One worker founds the run with the model as it built it; the others adopt that."""
        feed = self._feed
        feed.wait(lambda assignment: assignment.describes_run or assignment.HasField("blueprint"))
        if not feed.current.HasField("blueprint"):
            self._found(setup)
        spec = RunSpec.from_json(feed.current.spec_json)
        if any(getattr(spec, key) != getattr(setup.plan.spec, key) for key in _SHAPE_THE_DATA):
            raise Dismissed  # the code gave other keys here; our successor will get the founder's
        setup.settle(spec)
        blueprint, workers_step = decode.blueprint(feed.current.blueprint), spec.mode.workers_step
        setup.batches.computes_order = blueprint.computes_order
        averaged = {buffer.name for buffer in blueprint.buffers}
        inventory, own = setup.take_stock(workers_step, averaged)
        if fault := difference(own, blueprint):
            raise RainbandError(fault)
        read_origin = partial(self._read_origin, wire.FROZEN)
        if own.frozen_checksum != blueprint.frozen_checksum:
            values = ((name, read_origin(name, like)) for name, like in inventory.frozen.items())
            install(setup.model, values, inventory)
            inventory, own = setup.take_stock(workers_step, averaged)
        planes: dict[str, Mapping[str, Tensor]] = {
            wire.WEIGHTS: inventory.parameters,
            wire.BUFFERS: inventory.buffers,
        }
        for plane, tensors in planes.items() if workers_step else ():
            for name, tensor in tensors.items():
                tensor.data.copy_(self._read_origin(plane, name, tensor).view(tensor.shape))
        # Shard 0 schedules scoring and the export by the blueprint, so every worker goes by it too.
        if not blueprint.joins_outputs:
            setup.objective.whole_set = None
        if not blueprint.awaits_lead:
            setup.export = None
        return Replica(setup.model, inventory, own, spec, setup.device, read_origin)

    def _found(self, setup: Setup) -> None:
        if self._spec.weights:
            name = PurePath(self._spec.weights).name
            load_starting_weights(setup.model, self._files.read("weights"), name)
        workers_step = setup.workers_step(self._settings.folder)
        setup.check(setup.plan.mode, workers_step)  # now, and not on a server
        inventory, own = setup.take_stock(workers_step, averaged_buffers(setup.file, setup.model))
        header = node_pb2.RunDescription(
            seat=self._feed.current.seat,
            blueprint=run_pb2.Blueprint(**asdict(own)),
            needs_workers=encodable(setup.what_needs_workers(self._settings.folder)),
            remarks=map(encodable, setup.describe()),
            spec_json=self._spec.over(setup.file.keys).to_json() if setup.file.keys else "",
        )
        chunks = partial(stream_file, inventory.origin(), {})
        with suppress(StateError):  # our seat was taken away, or this was a repeat
            self._files.upload(node_pb2.UploadHeader(description=header), chunks)
        self._feed.wait(lambda assignment: assignment.HasField("blueprint"))

    @cached_property
    def _files(self) -> RunFiles:
        """Not before the last fork."""
        settings, feed = self._settings, self._feed
        run_id, security = feed.current.run_id, settings.security.for_run(feed.current.credential)
        return RunFiles(settings.coordinator, security, run_id, lambda: feed.must_leave_at_once)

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
