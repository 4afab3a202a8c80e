"""The model that a run begins with: the first worker uploads its own, and all others adopt that."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import PurePath

import torch
from torch import Tensor

from rainband.errors import RainbandError, StateError
from rainband.job.secrets import Mask
from rainband.node.run_files import RunFiles
from rainband.rpc import decode
from rainband.spec import RunSpec
from rainband.tensors import wire
from rainband.tensors.flat import DTYPES, bytes_of, stream_file
from rainband.tensors.tensorfile import Entry, read_index
from rainband.text import encodable
from rainband.trainer.model.installing import install
from rainband.trainer.model.inventory import averaged_buffers, difference
from rainband.trainer.model.replica import Replica
from rainband.trainer.model.starting_weights import load_starting_weights
from rainband.trainer.seat import Dismissed
from rainband.trainer.setup import Setup
from rainband.v1 import node_pb2, run_pb2
from rainband_worker.process.assignment import AssignmentFeed

_SHAPE_THE_DATA = ("seed", "shuffle", "drop_last", "batch_size", "micro_batch_size", "precision")


class Origin:
    def __init__(self, feed: AssignmentFeed, files: RunFiles, spec: RunSpec) -> None:
        """`spec` is the one that the user's code was built with."""
        self._feed, self._files, self._spec = feed, files, spec

    def adopt(self, setup: Setup) -> Replica:
        """Gives this worker's copy of it. The first worker describes the run beforehand."""
        feed = self._feed
        feed.wait(lambda assignment: assignment.describes_run or assignment.HasField("blueprint"))
        if not feed.current.HasField("blueprint"):
            self._describe_run(setup)
        spec = RunSpec.from_json(feed.current.spec_json)
        if any(getattr(spec, key) != getattr(setup.plan.spec, key) for key in _SHAPE_THE_DATA):
            raise Dismissed  # the code gave other keys here; our successor will get the run's
        setup.settle(spec)
        blueprint, workers_step = decode.blueprint(feed.current.blueprint), spec.mode.workers_step
        setup.batches.computes_order = blueprint.computes_order
        averaged = {buffer.name for buffer in blueprint.buffers}
        inventory, own = setup.take_stock(workers_step, averaged)
        if fault := difference(own, blueprint):
            raise RainbandError(fault)
        if own.frozen_checksum != blueprint.frozen_checksum:
            values = (
                (name, self.read_frozen(name, like)) for name, like in inventory.frozen.items()
            )
            install(setup.model, values, inventory)
            inventory, own = setup.take_stock(workers_step, averaged)
        planes: dict[str, Mapping[str, Tensor]] = {
            wire.WEIGHTS: inventory.parameters,
            wire.BUFFERS: inventory.buffers,
        }
        for plane, tensors in planes.items() if workers_step else ():
            for name, tensor in tensors.items():
                tensor.data.copy_(self._read(plane, name, tensor).view(tensor.shape))
        # Shard 0 schedules scoring and the export by the blueprint, so every worker goes by it too.
        if not blueprint.joins_outputs:
            setup.objective.whole_set = None
        if not blueprint.awaits_lead:
            setup.export = None
        return Replica(setup.model, inventory, own, spec, setup.device)

    def read_frozen(self, name: str, like: Tensor | None = None) -> Tensor:
        return self._read(wire.FROZEN, name, like)

    def _describe_run(self, setup: Setup) -> None:
        if name := self._spec.continue_from or PurePath(self._spec.weights or "").name:
            load_starting_weights(setup.model, self._files.read("weights"), name)
        workers_step = setup.workers_step()
        setup.check(setup.plan.mode, workers_step)  # now, and not on a server
        inventory, own = setup.take_stock(workers_step, averaged_buffers(setup.recipe, setup.model))
        mask = Mask(self._feed.current.secrets)
        header = node_pb2.RunDescription(
            seat=self._feed.current.seat,
            blueprint=run_pb2.Blueprint(**asdict(own)),
            needs_workers=encodable(setup.what_needs_workers()),
            remarks=[mask.over(encodable(line)) for line in setup.describe()],
            spec_json=self._spec.over(setup.recipe.keys).to_json() if setup.recipe.keys else "",
        )
        chunks = partial(stream_file, inventory.origin(), {})
        with suppress(StateError):  # our seat was taken away, or this was a repeat
            self._files.upload(node_pb2.UploadHeader(description=header), chunks)
        self._feed.wait(lambda assignment: assignment.HasField("blueprint"))

    @cached_property
    def _entries(self) -> dict[str, Entry]:
        return read_index(partial(self._files.read, "origin")).entries

    def _read(self, plane: str, name: str, like: Tensor | None = None) -> Tensor:
        entry = self._entries.get(f"{plane}/{name}")
        if entry is None or (like is not None and entry.size != like.nbytes):
            raise RainbandError(f"build_model gave another {name} than when the run began")
        value = torch.empty(entry.shape, dtype=DTYPES[entry.dtype])
        self._files.read_into("origin", [(entry.offset, bytes_of(value))] if entry.size else [])
        return value
