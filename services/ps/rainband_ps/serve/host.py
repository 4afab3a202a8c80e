"""The threads and the lock round one shard of a model: what shard 0 and the others share."""

import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from rainband.errors import SpecError, StateError
from rainband.job.plan import Plan
from rainband.job.position import RunPosition
from rainband.node.machine import give_back_freed_memory
from rainband.node.run_files import RunFiles
from rainband.rpc import decode
from rainband.tensors.flat import Vector, stream_file, use_threads
from rainband.v1 import node_pb2
from rainband.v1 import shard_pb2 as pb
from rainband_ps.centre.publisher import Outgoing
from rainband_ps.centre.rules.registry import make_rule
from rainband_ps.serve.base import POLL_SECONDS, Caller, Host, ServerContext
from rainband_ps.serve.restore import read_checkpoint
from rainband_ps.shard import Shard
from rainband_ps.summing.inbox import Inbox


class ShardHost(Host):
    """The shard and its decisions are under `lock`, which a long update holds for seconds."""

    shard: Shard
    """Set, once the checkpoint has been read, when `ready` is."""

    def __init__(self, assignment: node_pb2.ShardAssignment, context: ServerContext) -> None:
        super().__init__(assignment, context)
        self.blueprint = blueprint = decode.blueprint(assignment.blueprint)
        self.plan = Plan(self.spec, blueprint.train_samples, blueprint.eval_samples)
        self.lock, self.ready = threading.Condition(), threading.Event()
        self.security = context.security.for_run(assignment.credential)
        self._files = RunFiles(
            context.coordinator, self.security, assignment.run_id, self.closed.is_set
        )
        self._background = futures.ThreadPoolExecutor(1)
        self._signals: dict[int, SimpleQueue[int]] = {}
        """By session, what other shards have said of its turn. It wakes no other session."""

    @property
    def is_saving(self) -> bool:
        return self.ready.is_set() and self._files.is_transferring

    def start(self) -> None:
        self._background.submit(self._restore)

    def close(self) -> None:
        super().close()
        self._files.close()
        self._background.shutdown(wait=False, cancel_futures=True)

    def greet(self, caller: Caller, hello: pb.Hello) -> tuple[pb.Reply, Inbox]:
        with self.lock:
            self.wait(caller, self.ready.is_set)
            if hello.layout_checksum != self.shard.layout.checksum:
                raise SpecError("the worker's parameters have other names, dtypes or shapes")
            return self._open(caller, hello), self.shard.inbox(caller.session)

    def pull(self, caller: Caller, pull: pb.Pull) -> Outgoing | None:
        with self.lock:
            self.wait(caller, lambda: self.shard.commit >= pull.commit)
            publisher = self.shard.publisher
            if pull.fragments:
                self._await_update(caller, pull.fragments)
                return publisher.fetch_fragments(caller.session, pull.fragments)
            if pull.HasField("snapshot"):
                return publisher.fetch_snapshot(pull.snapshot, self._into(caller, pull.fetch))
            return None

    def look_up(self, caller: Caller, lookup: pb.Lookup) -> Outgoing:
        snapshot = lookup.snapshot if lookup.HasField("snapshot") else None
        with self.lock:
            self.check(caller)
            return self.shard.publisher.look_up(lookup.table, lookup.ids, snapshot)

    def let_go(self, caller: Caller, fetch: pb.Fetch | None) -> Outgoing | None:
        """The end of a turn: the worker gets its inbox back, and the weights if it asked."""
        self.shard.unstage(caller.session)
        if fetch is None:
            return None
        self.shard.settle()
        have = fetch.have if fetch.HasField("have") else None
        return self.shard.publisher.fetch(
            caller.session, have, self._into(caller, fetch), fetch.exact
        )

    def leave(self, caller: Caller) -> None:
        self.meter.receiving(caller.session, False)

    def wait(self, caller: Caller, condition: Callable[[], bool]) -> None:
        self.check(caller)
        while not condition():
            self.lock.wait(POLL_SECONDS)
            self.check(caller)

    def signal(self, session: int, number: int = 0) -> None:
        if signals := self._signals.get(session):
            signals.put(number)

    def await_signals(self, caller: Caller, count: int, number: int = 0) -> None:
        """Without the lock. Signals with another number are left over from a turn that failed."""
        while count:
            self.check(caller)
            if (signals := self._signals.get(caller.session)) is None:
                raise StateError(f"session {caller.session} is closed")
            with suppress(Empty):
                count -= signals.get(timeout=POLL_SECONDS) == number

    def set_threads(self) -> None:
        """For a thread that is about to compute."""
        if means := self.shard.rule.means:
            means.threads = self.assignment.threads
        use_threads(self.assignment.threads, 0 if means else self.shard.centre.span.size)

    def apply(self, commit: pb.Commit) -> None:
        self.set_threads()
        started = time.perf_counter()
        self.shard.apply(commit)
        if commit.HasField("open"):
            self._signals[self.shard.commit] = SimpleQueue()
        elif commit.HasField("close"):
            del self._signals[commit.close.session]
        self.meter.add("applying_seconds", time.perf_counter() - started)

    def save(
        self, save: pb.Commit.Save, part: node_pb2.CheckpointPart, metadata: dict[str, str]
    ) -> None:
        """Copies the state now, and uploads it while training goes on."""
        part.generation, part.shard = self.generation, self.assignment.shard
        part.commit = self.shard.commit
        if self.plan.spec.collect_stats:
            part.stats.CopyFrom(self.meter.read())
        tensors = self.shard.state(save)

        def upload() -> None:
            with self.failing("saving a checkpoint"):
                chunks = partial(stream_file, tensors, metadata)
                self._files.upload(node_pb2.UploadHeader(part=part), chunks)
            tensors.clear()
            give_back_freed_memory()

        self._background.submit(upload)

    @abstractmethod
    def _open(self, caller: Caller, hello: pb.Hello) -> pb.Reply:
        """Sets `caller.session`."""

    @abstractmethod
    def _begin(self, position: RunPosition) -> None:
        """Called under the lock, once the shard is restored."""

    def _await_update(self, caller: Caller, fragments: Sequence[int]) -> None:
        """Gives up the lock meanwhile, so that pushes go on."""
        while busy := [each for each in self.shard.rule.under_way(fragments) if not each.done()]:
            self.lock.release()
            try:
                futures.wait(busy, POLL_SECONDS)
            finally:
                self.lock.acquire()
            self.check(caller)
        self.set_threads()
        self.shard.settle(fragments)

    def _into(self, caller: Caller, fetch: pb.Fetch) -> dict[str, Vector]:
        inbox = self.shard.inbox(caller.session)
        return {part: inbox.segment(part, name) for part, name in fetch.into.items()}

    def _restore(self) -> None:
        assignment = self.assignment
        with self.failing("restoring a checkpoint"):
            index = assignment.shard
            shard = Shard(self.plan, self.blueprint, index, assignment.placement, make_rule)
            span = shard.centre.weights.span
            pieces = [*span.pieces, *(table.piece for table in shard.centre.tables)]
            has_uncut = index == 0 and not self.plan.mode.workers_step
            tensors, position = read_checkpoint(
                self._files, assignment.restore, self.blueprint, pieces, has_uncut
            )
            shard.load(tensors)
            del tensors
            give_back_freed_memory()
            with self.lock:
                self.shard = shard
                self._begin(position)
                self.ready.set()
                self.lock.notify_all()
            self.log.info("shard ready", bytes=span.size, frontier=position.frontier)
