"""A run's stream of events, carried on across lost connections."""

import contextlib
import time
from collections.abc import Generator

import grpc

from rainband.calls.connection import Connection
from rainband.errors import UnreachableError
from rainband.records import Event
from rainband.rpc import decode
from rainband.v1 import control_pb2

_SHORTEST_TRY = 0.1


def follow(
    connection: Connection, run_id: str, after: int, timeout: float | None
) -> Generator[Event, None, None]:
    """Ends with the run's final state, or raises `TimeoutError`."""
    deadline = None if timeout is None else time.monotonic() + timeout
    patience, lost_at = connection.patience, None
    while True:
        try:
            with contextlib.closing(_stream(connection, run_id, after, deadline)) as events:
                for event in events:
                    after, lost_at = event.sequence, None
                    yield event
            return
        except UnreachableError as error:
            fault = error
        connection.check_open()
        now = time.monotonic()
        if deadline is not None and now + _SHORTEST_TRY >= deadline:
            time.sleep(max(deadline - now, 0))
            raise TimeoutError
        if lost_at is None:
            lost_at = now
            text = f"lost the coordinator; waiting up to {patience:g} s for it to come back"
            yield Event("reconnecting", text, sequence=after, time=time.time())
        elif now - lost_at >= patience:
            raise UnreachableError(f"{fault} (gave up after {patience:g} s)")
        connection.await_reconnection()


def _stream(
    connection: Connection, run_id: str, after: int, deadline: float | None
) -> Generator[Event, None, None]:
    # Even with no time left, a run that is already over gets the chance to say so.
    timeout = None if deadline is None else max(deadline - time.monotonic(), _SHORTEST_TRY)
    request = control_pb2.WatchRunRequest(run=run_id, after=after)
    stream = connection.stub.WatchRun(request, timeout=timeout)
    at_rest = False
    try:
        for reply in stream:
            if reply.HasField("event"):
                after = reply.event.sequence
                yield decode.event(reply.event)
            elif reply.HasField("run"):
                run = decode.run_info(reply.run)
                at_rest = not run.is_active
                yield Event("progress", step=run.steps, sequence=after, time=time.time(), run=run)
    except grpc.RpcError as error:
        raise connection.error_of(error) from None
    finally:
        stream.cancel()
    if not at_rest:
        raise UnreachableError("the coordinator ended the watch before the run was over")
