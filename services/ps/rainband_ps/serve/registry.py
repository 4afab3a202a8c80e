"""The shards that this server holds, kept in step with what the coordinator assigns."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import structlog

from rainband.errors import AuthError, NotFoundError, StateError
from rainband.rpc.channels import REFUSAL
from rainband.v1 import node_pb2, run_pb2
from rainband.v1.shard_pb2 import Hello
from rainband_ps.serve.base import Host, ServerContext
from rainband_ps.serve.follower import FollowerHost
from rainband_ps.serve.leader import LeaderHost
from rainband_ps.serve.metrics import Meter
from rainband_ps.serve.ranks import RanksHost

log = structlog.get_logger()

_ASSIGNMENT_SECONDS = 2.0
"""A caller may hear of a placement a little before we do, or before we hear of its machine."""
_SWEEP_SECONDS = 0.3
"""By then the calls that were using a dropped shard have ended."""


class Registry:
    def __init__(self, context: ServerContext) -> None:
        self._context = context
        self._hosts: dict[str, Host] = {}
        self._refusals: list[node_pb2.ShardReport] = []
        """Of the shards that could not even be set up."""
        self._calls: dict[Callable[[], object], tuple[Host, bytes]] = {}
        """By what ends it, each call that was admitted with a pass."""
        self._changed = threading.Condition()

    def obey(self, response: node_pb2.AttachResponse) -> None:
        hosts, refusals = {}, []
        for assignment in response.shards:
            host = self._hosts.get(assignment.run_id)
            if host and host.generation == assignment.placement.generation:
                host.reassign(assignment)
            else:
                try:
                    host = _kind_of(assignment)(assignment, self._context)
                except Exception as error:  # it must not cost the other runs their shards
                    log.exception("cannot hold a shard", run=assignment.run_id)
                    refusals.append(_refusal(assignment, error))
                    continue
                host.start()
            hosts[assignment.run_id] = host
        with self._changed:
            dropped = [host for run, host in self._hosts.items() if hosts.get(run) is not host]
            self._hosts, self._refusals = hosts, refusals
            self._changed.notify_all()
            admitted = {host: set(host.assignment.admitted) for host, _ in self._calls.values()}
            revoked = [end for end, (host, it) in self._calls.items() if it not in admitted[host]]
        for end in revoked:
            end()
        for host in dropped:
            host.close()
        if dropped:  # a shard is a cycle, which keeps its workers' shared memory alive as well
            sweep = threading.Timer(_SWEEP_SECONDS, gc.collect)
            sweep.daemon = True
            sweep.start()

    def report(self, first: bool) -> node_pb2.AttachRequest:
        reports = [host.report(first) for host in self._hosts.values()]
        return node_pb2.AttachRequest(shards=reports + self._refusals)

    def meters(self) -> dict[str, Meter]:
        return {run: host.meter for run, host in self._hosts.items()}

    @property
    def is_saving(self) -> bool:
        return any(host.is_saving for host in self._hosts.values())

    def is_empty(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._hosts, timeout)

    @contextmanager
    def visiting(
        self, hello: Hello, digest: bytes | None, end: Callable[[], object]
    ) -> Iterator[Host]:
        """`digest` is that of the caller's pass, or None for an admin.

        `end` is called if the caller's machine is revoked during the block.
        """
        with self._changed:
            host = self._find(hello, digest)
            if digest is not None:
                self._calls[end] = host, digest
        try:
            yield host
        finally:
            with self._changed:
                self._calls.pop(end, None)

    def _find(self, hello: Hello, digest: bytes | None) -> Host:
        def has_arrived() -> bool:
            host = self._hosts.get(hello.run_id)
            return host is not None and host.generation >= hello.generation

        def is_decided() -> bool:
            host = self._hosts[hello.run_id]
            is_stale = host.generation != hello.generation
            return is_stale or digest is None or digest in host.assignment.admitted

        self._changed.wait_for(lambda: has_arrived() and is_decided(), _ASSIGNMENT_SECONDS)
        if not has_arrived():
            raise NotFoundError(f"this server holds no shard of run {hello.run_id[:40]!r}")
        if not is_decided():
            raise AuthError(REFUSAL)
        if (host := self._hosts[hello.run_id]).generation != hello.generation:
            raise StateError(f"generation {hello.generation} was replaced by {host.generation}")
        return host


def _kind_of(assignment: node_pb2.ShardAssignment) -> type[Host]:
    if assignment.ranks:
        return RanksHost
    return FollowerHost if assignment.shard else LeaderHost


def _refusal(assignment: node_pb2.ShardAssignment, error: Exception) -> node_pb2.ShardReport:
    return node_pb2.ShardReport(
        run_id=assignment.run_id,
        generation=assignment.placement.generation,
        failure=run_pb2.Failure(message=f"setting up a shard: {error}"),
    )
