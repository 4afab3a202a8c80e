"""What a server keeps for each run that it serves, whatever the run's kind."""

import io
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import structlog

from rainband.errors import LimitError, RainbandError, SpecError, StateError
from rainband.rpc.address import Address
from rainband.security import Security
from rainband.spec import RunSpec
from rainband.v1 import node_pb2, run_pb2
from rainband_ps.serve.metrics import Meter

log = structlog.get_logger()

POLL_SECONDS = 0.25
"""How often a waiting handler checks that its caller is still there."""


@dataclass(frozen=True)
class ServerContext:
    coordinator: Callable[[], Address]
    security: Security
    report_now: Callable[[], None]


@dataclass
class Caller:
    """One worker's stream."""

    is_active: Callable[[], bool]
    session: int = 0
    outputs: io.BytesIO = field(default_factory=io.BytesIO)
    """Those that will go with its next scores."""


class Host(ABC):
    """Any thread may close it, fail it or ask for a report, and none of those waits for its work.

    `assignment` is replaced, but never changed.
    """

    def __init__(self, assignment: node_pb2.ShardAssignment, context: ServerContext) -> None:
        self.assignment = assignment
        self.generation = assignment.placement.generation
        self.context = context
        self.spec = RunSpec.from_json(assignment.spec_json)
        self.meter = Meter()
        self.closed = threading.Event()
        self.failure: run_pb2.Failure | None = None
        self._first_failure = threading.Lock()
        """Taken by whoever sets `failure`, and never given back."""
        self.log = log.bind(run=assignment.run_id, shard=assignment.shard, gen=self.generation)

    @property
    def is_serving(self) -> bool:
        return not (self.closed.is_set() or self.failure)

    @property
    def is_saving(self) -> bool:
        return False

    def start(self) -> None:
        return

    def close(self) -> None:
        self.closed.set()

    def reassign(self, assignment: node_pb2.ShardAssignment) -> None:
        self.assignment = assignment

    def report(self, first: bool) -> node_pb2.ShardReport:
        return node_pb2.ShardReport(
            run_id=self.assignment.run_id,
            generation=self.generation,
            failure=self.failure,
            stats=self.meter.read() if self.spec.collect_stats else None,
        )

    @abstractmethod
    def leave(self, caller: Caller) -> None:
        """The caller's stream has ended."""

    def check(self, caller: Caller) -> None:
        if not (self.is_serving and caller.is_active()):
            raise StateError(f"generation {self.generation} of this shard has ended")

    @contextmanager
    def failing(self, doing: str) -> Iterator[None]:
        """Turns any error into the shard's failure, which the coordinator then acts on."""
        try:
            yield
        except Exception as error:
            if not self.closed.is_set():
                self.log.warning("shard failed", exc_info=not isinstance(error, RainbandError))
                self.fail(f"{doing}: {error}", fatal=isinstance(error, LimitError | SpecError))

    def fail(self, message: str, fatal: bool) -> None:
        if self._first_failure.acquire(blocking=False):
            self.log.error("failed", reason=message)
            self.failure = run_pb2.Failure(message=message, fatal=fatal)
            self.context.report_now()
