"""What the update rules have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from concurrent.futures import Future

from torch import Tensor

from rainband.errors import SpecError
from rainband.job.blueprint import Blueprint
from rainband.tensors.amendments import Amendments
from rainband.tensors.flat import Flat, Vector
from rainband.v1.shard_pb2 import Commit, Push
from rainband_ps.centre.optimizer import ShardOptimizer
from rainband_ps.centre.table import RowGradients
from rainband_ps.centre.weights import Centre, Tensors
from rainband_ps.decide.pacing import Pacing
from rainband_ps.summing.inbox import Staged
from rainband_ps.summing.streamed_means import StreamedMeans


class Rule(ABC):
    """A round is any number of `accept` calls, then perhaps `update`, and then `discard`."""

    pacing: Pacing
    part: str
    """The part that every push has."""
    means: StreamedMeans | None = None
    """Of a rule that hands its means back, and changes no weights."""

    def __init__(self, blueprint: Blueprint, centre: Centre) -> None:
        self._parameters = len(blueprint.parameters)
        self.centre = centre

    @abstractmethod
    def accept(self, accept: Commit.Accept, staged: Staged) -> None:
        """May go on reading `staged` until `release` is called for its session."""

    @abstractmethod
    def update(self, update: Commit.Update) -> None:
        """Changes `centre.master` and the buffers."""

    def under_way(self, fragments: Sequence[int]) -> list[Future[Vector]]:
        """What `update` has left to another thread, for these fragments or else for all."""
        return []

    def finish(self, fragments: Sequence[int]) -> None:
        """Waits for that, and changes `centre.master` by it."""
        return

    @abstractmethod
    def discard(self) -> None:
        """Forgets the round's pushes."""

    def amend(self, amendments: Amendments) -> None:
        """The round's, before its `update`."""
        self.centre.amend(amendments)

    def release(self, session: int) -> None:
        return

    def takes(self, part: str) -> bool:
        """Whether a push may have this part, laid out as the weights are."""
        return part == self.part

    def check(self, staged: Staged) -> None:
        """Raises SpecError for tensors that `accept` could not use."""
        if self.part not in staged.flats:
            raise SpecError(f"the push has no {self.part}")

    def check_push(self, push: Push) -> None:
        """Raises SpecError for a push whose commit could not be applied."""
        if not all(0 <= result.weight < float("inf") for result in push.batches):
            raise SpecError("a batch's weight must be finite, and 0 or more")
        if len(push.mask) not in (0, self._parameters):
            raise SpecError(f"the mask has {len(push.mask)} bytes, not {self._parameters}")
        if push.is_alone and not self.may_be_alone(push):
            raise SpecError("only the push of a whole step that workers apply can be alone")

    def may_be_alone(self, push: Push) -> bool:
        return False

    def squared_norm(self) -> list[float]:
        """Of the round's gradient, in blocks. Needed only with `pacing.measures_norm`."""
        return []

    def published(self) -> dict[str, Flat | bytes]:
        """The parts that a fetch gets besides weights and buffers."""
        return {}

    def state(self) -> Tensors:
        return {}

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        return


class GradientRule(Rule):
    """A rule that runs the optimizer on the servers."""

    def __init__(self, blueprint: Blueprint, centre: Centre) -> None:
        super().__init__(blueprint, centre)
        self.optimizer = ShardOptimizer(centre.master, centre.tables, blueprint.optimizers)
        self.rows = RowGradients(centre.tables)

    def check(self, staged: Staged) -> None:
        super().check(staged)
        self.rows.read(staged)

    def check_push(self, push: Push) -> None:
        super().check_push(push)
        self.optimizer.parse(push.groups_json)

    def state(self) -> Tensors:
        return self.optimizer.state()

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        self.optimizer.load(tensors)
