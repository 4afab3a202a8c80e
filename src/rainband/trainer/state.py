"""A worker's copy of the run's whole state, where the workers step: what a checkpoint holds."""

import zlib
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from rainband.errors import RainbandError
from rainband.job.plan import Plan
from rainband.job.position import POSITION_KEY, RunPosition
from rainband.node.run_files import RunFiles
from rainband.records import Point
from rainband.tensors import wire
from rainband.tensors.flat import DTYPES, bytes_of
from rainband.tensors.tensorfile import read_index, shortfall
from rainband.trainer.changes.tracker import Changes
from rainband.trainer.model.replica import Replica
from rainband.trainer.model.signs import digest
from rainband.trainer.optim.retuning import Retuning
from rainband.trainer.optim.stepper import Stepper

_BEST = "best."
_FROZEN = f"{wire.FROZEN}/"
_RECENT_POINTS = 1_000


class RunState:
    position: RunPosition
    step: int
    """How many have been applied."""
    rate_drops: int
    _evaluations: int
    _best_step: int | None

    def __init__(
        self, plan: Plan, replica: Replica, stepper: Stepper, changes: Changes, has_own_loop: bool
    ) -> None:
        """The model is to be the run's origin."""
        self._plan, self._replica, self._changes = plan, replica, changes
        self._retuning = Retuning(
            plan.spec.continue_from, replica.inventory.parameters, stepper.kept
        )
        replica.kept.on_add = self._retuning.note
        for name, kept in stepper.kept.items():
            replica.kept.add(name, kept)
        self._best: dict[str, Tensor] = {}
        self._loaded: tuple[dict[str, Tensor], Mapping[str, str]] | None = None
        """The checkpoint, until a step has gone on from it."""
        self._has_own_loop = has_own_loop
        self.points: deque[Point] = deque(maxlen=_RECENT_POINTS)
        self._start_from(RunPosition())

    @property
    def position_json(self) -> str:
        """For shard 0. Empty if this state is of no use to the run."""
        return self.position.to_json() if self.is_sound else ""

    def observe(
        self, told: RunPosition, on_evaluation: Callable[[Mapping[str, float], int], None]
    ) -> None:
        """Does what has been decided about this step's weights. `told` may be a step ahead."""
        self.rate_drops = told.rate_drops
        if told.best_step == self.step != self._best_step:
            with self._changes.set_aside():
                self._best_step, self._best = self.step, _copied(self._model())
        if told.evaluations > self._evaluations and told.eval_step == self.step:
            self._evaluations = told.evaluations
            if told.is_on_the_curve:
                self.points.append(Point("eval", self.step, told.eval))
            on_evaluation(dict(told.eval), self.step)
        if told.frontier == self.position.frontier:
            if told.reverted and not self.position.reverted:
                self._set_model(self._best)
            self.position = told

    def advance(self, after: RunPosition, point: Point | None) -> None:
        """The next step has been applied."""
        self.position, self.step, self.rate_drops = after, self.step + 1, after.rate_drops
        self.points.extend([point] if point else [])
        self._loaded = None

    def copy(self, weights_only: bool) -> tuple[dict[str, Tensor], dict[str, str]]:
        """The tensors and the metadata of a checkpoint's file."""
        with self._changes.set_aside():
            tensors, metadata = self._model(), {POSITION_KEY: self.position.to_json()}
            if weights_only:
                return _copied(tensors), metadata
            tensors |= self._replica.kept.pack()
            metadata |= self._retuning.metadata()
            return _copied(tensors) | {_BEST + k: v for k, v in self._best.items()}, metadata

    def digest(self) -> int:
        """Of the whole model."""
        return zlib.crc32(repr(sorted((k, digest(v)) for k, v in self._model().items())).encode())

    def load(self, files: RunFiles, name: str) -> None:
        """Changes nothing unless the file has all of the model."""
        index = read_index(partial(files.read, name))
        shapes = {key: tensor.shape for key, tensor in self._tensors().items()}
        if any(key.startswith(_BEST) for key in index.entries):
            shapes |= {_BEST + key: shape for key, shape in shapes.items()}
        if fault := shortfall([index], shapes):
            raise RainbandError(f"the checkpoint in {name} {fault}")
        entries, metadata = index.entries.items(), index.metadata
        self._retuning.check(metadata)
        tensors = {
            key: torch.empty(entry.shape, dtype=DTYPES[entry.dtype]) for key, entry in entries
        }
        files.read_into(name, [(e.offset, bytes_of(tensors[key])) for key, e in entries if e.size])
        self._set_model(tensors)
        self._best = {k.removeprefix(_BEST): v for k, v in tensors.items() if k.startswith(_BEST)}
        self._start_from(RunPosition.from_json(metadata[POSITION_KEY]))
        self._load_kept(tensors, metadata)
        self.points.clear()
        self._loaded = (tensors, metadata) if self._has_own_loop else None

    def load_again(self) -> None:
        """The loop has since run code whose effects the checkpoint had already."""
        if self._loaded:
            tensors, metadata = self._loaded
            self._set_model(self._best if self.position.reverted and self._best else tensors)
            self._load_kept(tensors, metadata)

    def _load_kept(self, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
        self._replica.kept.load(tensors, metadata, self._retuning.replaced(metadata))
        self._retuning.apply(metadata, self.step)

    def _start_from(self, position: RunPosition) -> None:
        self.position, self.step = position, self._plan.step_of(position.frontier)
        self._evaluations, self._best_step = position.evaluations, position.best_step
        self.rate_drops, self.is_sound = position.rate_drops, True
        """False once the loop has gone through a step that the run never took, or is to load."""

    def _tensors(self) -> dict[str, Tensor]:
        inventory = self._replica.inventory
        planes: dict[str, Mapping[str, Tensor]] = {
            wire.WEIGHTS: inventory.parameters,
            wire.BUFFERS: self._replica.buffers.tensors,
        }
        return {f"{plane}/{k}": v for plane, own in planes.items() for k, v in own.items()}

    def _model(self) -> dict[str, Tensor]:
        """Its tensors, less the frozen ones that the origin still has."""
        untrained = self._changes.untrained
        current = untrained.current()
        return self._tensors() | {_FROZEN + name: current[name] for name in untrained.moved}

    @torch.no_grad()
    def _set_model(self, tensors: Mapping[str, Tensor]) -> None:
        self._changes.take_back()
        for name, tensor in self._tensors().items():
            if name in tensors:
                tensor.copy_(tensors[name])
        frozen = {k.removeprefix(_FROZEN): v for k, v in tensors.items() if k.startswith(_FROZEN)}
        self._changes.untrained.adopt(frozen)
        self._changes.resume()


def _copied(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
