"""The gRPC face of a parameter server."""

import hmac
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from itertools import starmap
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from rainband.errors import RainbandError, SpecError, UnreachableError
from rainband.rpc import changes, tokens
from rainband.rpc.channels import HEALTH_CHECK, REFUSAL, status_of
from rainband.rpc.lane import Lane
from rainband.security import Security, offered_token
from rainband.tensors import wire
from rainband.v1 import shard_pb2 as pb
from rainband_ps.serve import conversation
from rainband_ps.serve.base import Caller, Host
from rainband_ps.serve.host import ShardHost
from rainband_ps.serve.leader import LeaderHost
from rainband_ps.serve.port import Port
from rainband_ps.serve.ranks import RanksHost
from rainband_ps.serve.registry import Registry


class ShardServicer:
    def __init__(self, registry: Registry, port: Port, security: Security) -> None:
        self._registry, self._port, self._security = registry, port, security

    def handler(self) -> grpc.GenericRpcHandler:
        """`Train` takes and gives raw frames, so that chunks are not copied through protobuf."""
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Train": grpc.stream_stream_rpc_method_handler(self.Train),
            "Heartbeat": grpc.unary_unary_rpc_method_handler(
                self.Heartbeat,
                pb.HeartbeatRequest.FromString,
                pb.HeartbeatResponse.SerializeToString,
            ),
            "Hold": grpc.stream_unary_rpc_method_handler(
                self.Hold, pb.HoldRequest.FromString, pb.HoldResponse.SerializeToString
            ),
            "ReadHeld": grpc.unary_stream_rpc_method_handler(
                self.ReadHeld, pb.ReadHeldRequest.FromString, pb.ReadHeldResponse.SerializeToString
            ),
        }
        return grpc.method_handlers_generic_handler("rainband.v1.ShardService", methods)

    def Train(self, frames: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        caller, host, lane, visit = Caller(context.is_active), None, None, ExitStack()
        try:
            opening = _next_request(frames)
            if not opening.HasField("hello"):
                raise SpecError("the stream must open with hello")
            host = visit.enter_context(self._visiting(hello := opening.hello, context))
            reply, converse = _greet(host, caller, hello)
            lane = yield from self._reply_to_hello(reply, hello.wants_lane, frames)
            if lane is None:
                yield from starmap(wire.encode, converse(partial(_read_stream, frames)))
            elif context.add_callback(lane.hang_up):
                _write_lane(lane, converse(partial(_read_lane, lane)))
        except DecodeError:
            context.abort(*status_of(SpecError("the message is not a TrainRequest")))
        except RainbandError as error:
            context.abort(*status_of(error))
        except (MemoryError, RuntimeError, OSError) as error:
            # The worker would only come back, and send the same again.
            if host is not None and _is_out_of_memory(error):
                host.fail("serving a worker: out of memory", fatal=False)
            raise
        finally:
            visit.close()
            if host is not None:
                host.leave(caller)
            if lane is not None:
                lane.hang_up()

    def Heartbeat(
        self, request: pb.HeartbeatRequest, context: grpc.ServicerContext
    ) -> pb.HeartbeatResponse:
        with self._at_shard_0(request.hello, context) as leader:
            leader.hear(request.hello.seat, request.awaits_link)
        return pb.HeartbeatResponse()

    def Hold(
        self, requests: Iterator[pb.HoldRequest], context: grpc.ServicerContext
    ) -> pb.HoldResponse:
        with suppress(grpc.RpcError):  # the caller has gone
            hello = next(requests, pb.HoldRequest()).hello
            with self._at_shard_0(hello, context) as leader:
                for change in changes.decode(each.piece for each in requests):
                    leader.relay.hold(change)
        return pb.HoldResponse()

    def ReadHeld(
        self, request: pb.ReadHeldRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.ReadHeldResponse]:
        with self._at_shard_0(request.hello, context) as leader:
            for change in leader.relay.held():
                yield from (pb.ReadHeldResponse(piece=each) for each in changes.encode(change))

    @contextmanager
    def _at_shard_0(self, hello: pb.Hello, context: grpc.ServicerContext) -> Iterator[LeaderHost]:
        try:
            with self._visiting(hello, context) as host:
                if not isinstance(host, LeaderHost):
                    raise SpecError("only shard 0 takes this call")
                yield host
        except RainbandError as error:
            context.abort(*status_of(error))

    def _reply_to_hello(
        self, reply: pb.Reply, offers_lane: bool, frames: Iterator[bytes]
    ) -> Generator[bytes, None, Lane | None]:
        """Gives the lane, if the caller has taken one."""
        if not offers_lane:
            yield pb.TrainResponse(reply=reply).SerializeToString()
            return None
        with self._port.expecting() as ticket:
            reply.lane.CopyFrom(ticket.offer)
            yield pb.TrainResponse(reply=reply).SerializeToString()
            return ticket.redeem() if _next_request(frames).on_lane else None

    def _visiting(
        self, hello: pb.Hello, context: grpc.ServicerContext
    ) -> AbstractContextManager[Host]:
        metadata = context.invocation_metadata()
        is_admin = _has_clusters_token(metadata, self._security)
        digest = None if is_admin else tokens.digest(offered_token(metadata))
        return self._registry.visiting(hello, digest, context.cancel)


class RequireToken(grpc.ServerInterceptor):
    """A pass is checked later, since it may get here before the run's shard does."""

    def __init__(self, security: Security) -> None:
        self._security = security

    def intercept_service(self, proceed: Callable[..., Any], call: grpc.HandlerCallDetails) -> Any:
        metadata = call.invocation_metadata
        is_for_a_shard = call.method.startswith("/rainband.v1.ShardService/")
        has_pass = is_for_a_shard and tokens.is_for_servers(offered_token(metadata))
        if has_pass or call.method == HEALTH_CHECK or _has_clusters_token(metadata, self._security):
            return proceed(call)
        return grpc.stream_stream_rpc_method_handler(
            lambda _, context: context.abort(grpc.StatusCode.UNAUTHENTICATED, REFUSAL)
        )


def _has_clusters_token(metadata: Iterable[tuple[str, str | bytes]], security: Security) -> bool:
    """A server that has the node token knows the cluster's by what is derived from it."""
    if tokens.only_attaches(own := security.find_token() or ""):
        return hmac.compare_digest(tokens.for_nodes(offered_token(metadata)), own)
    return security.admits(metadata)


def _greet(
    host: Host, caller: Caller, hello: pb.Hello
) -> tuple[pb.Reply, Callable[[conversation.Requests], Iterator[wire.Frame]]]:
    """The reply, and what answers the requests after it."""
    if hello.shard != host.assignment.shard:
        raise SpecError(f"this is shard {host.assignment.shard} of the run")
    if isinstance(host, RanksHost):
        reply, session, rank = host.greet(caller, hello)
        converse = conversation.results_to if hello.wants_results else conversation.inputs_of
        return reply, partial(converse, host, session, rank)
    if isinstance(host, ShardHost) and not hello.follower:
        reply, inbox = host.greet(caller, hello)
        return reply, partial(conversation.with_worker, host, caller, inbox)
    if not isinstance(host, LeaderHost):
        raise SpecError("only shard 0 has a commit log")
    feed = host.followers.connect(hello.follower, hello.heard)
    return pb.Reply(), partial(conversation.with_follower, host, hello.follower, feed)


def _next_request(frames: Iterator[bytes]) -> pb.TrainRequest:
    return pb.TrainRequest.FromString(next(frames, b""))


def _read_stream(
    frames: Iterator[bytes], room: wire.Room
) -> Iterator[tuple[pb.TrainRequest, memoryview]]:
    with suppress(grpc.RpcError):  # the caller has gone
        yield from (wire.read_encoded(pb.TrainRequest, frame, room) for frame in frames)


def _read_lane(lane: Lane, room: wire.Room) -> Iterator[tuple[pb.TrainRequest, memoryview]]:
    while True:
        try:
            request = wire.read_lane(pb.TrainRequest, lane, room)
        except OSError as error:
            raise _broken(error) from None
        yield request


def _write_lane(lane: Lane, frames: Iterator[wire.Frame]) -> None:
    for frame in frames:
        try:
            lane.send(*frame)
        except OSError as error:
            raise _broken(error) from None


def _broken(error: OSError) -> UnreachableError:
    """Bytes that the caller did not send end its stream, just as a cut does."""
    return UnreachableError(f"the lane broke: {error.strerror or error}")


def _is_out_of_memory(error: Exception) -> bool:
    """PyTorch's allocator raises a plain RuntimeError, in the same words as the system."""
    return isinstance(error, MemoryError) or "allocate memory" in str(error)
