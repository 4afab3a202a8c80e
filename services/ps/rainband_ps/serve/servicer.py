"""The gRPC face of a parameter server."""

import os
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from rainband.errors import ForbiddenError, RainbandError, SpecError
from rainband.rpc import tokens
from rainband.rpc.channels import HEALTH_CHECK, REFUSAL, status_of
from rainband.security import Security, offered_token
from rainband.tensors import wire
from rainband.tensors.chunks import covered
from rainband.tensors.shared_memory import Doorbell, dial
from rainband.v1 import shard_pb2 as pb
from rainband_ps.serve.follower import FollowerHost
from rainband_ps.serve.host import Caller, ShardHost
from rainband_ps.serve.leader import LeaderHost
from rainband_ps.serve.metrics import Meter
from rainband_ps.serve.registry import Registry
from rainband_ps.state.inbox import Inbox
from rainband_ps.state.publisher import Outgoing


class ShardServicer:
    def __init__(self, registry: Registry, security: Security) -> None:
        self._registry, self._security = registry, security

    def handler(self) -> grpc.GenericRpcHandler:
        """`Train` takes and gives raw frames, so that chunks are not copied through protobuf."""
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Train": grpc.stream_stream_rpc_method_handler(self.Train),
            "Follow": grpc.stream_stream_rpc_method_handler(
                self.Follow, pb.FollowRequest.FromString, pb.FollowResponse.SerializeToString
            ),
            "Excuse": grpc.unary_unary_rpc_method_handler(
                self.Excuse, pb.ExcuseRequest.FromString, pb.ExcuseResponse.SerializeToString
            ),
        }
        return grpc.method_handlers_generic_handler("rainband.v1.ShardService", methods)

    def Train(self, frames: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        caller, host, doorbell = Caller(context.is_active), None, None
        try:
            opening, _ = wire.decode(pb.TrainRequest, next(frames, b""))
            if not opening.HasField("hello"):
                raise SpecError("the stream must open with hello")
            host = self._find(opening.hello, context)
            if opening.hello.shard != host.assignment.shard:
                raise SpecError(f"this is shard {host.assignment.shard} of the run")
            reply, inbox = host.greet(caller, opening.hello)
            yield from _frames(reply, None)
            if doorbell := (yield from _converse(host, caller, inbox, frames)):
                context.add_callback(doorbell.hang_up)
                for frame in _converse(host, caller, inbox, doorbell.frames()):
                    doorbell.send(frame)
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
            if doorbell is not None:
                doorbell.hang_up()
            if host is not None:
                host.leave(caller)

    def Follow(
        self, requests: Iterator[pb.FollowRequest], context: grpc.ServicerContext
    ) -> Iterator[pb.FollowResponse]:
        try:
            hello = next(requests, pb.FollowRequest()).hello
            leader = self._find(hello, context)
            if not isinstance(leader, LeaderHost):
                raise SpecError("only shard 0 has a commit log")
            log = leader.log_for(hello.shard)
            if not context.add_callback(lambda: leader.end_log(hello.shard)):
                return
            for commit in log:
                yield commit
                if commit.HasField("measure") and (answer := next(requests, None)):
                    leader.add_norm(hello.shard, answer.norm.blocks)
        except RainbandError as error:
            context.abort(*status_of(error))

    def Excuse(self, request: pb.ExcuseRequest, context: grpc.ServicerContext) -> pb.ExcuseResponse:
        try:
            leader = self._find(request.hello, context)
            if not isinstance(leader, LeaderHost):
                raise SpecError("only shard 0 knows who is overdue")
            leader.excuse(request.hello.seat)
        except RainbandError as error:
            context.abort(*status_of(error))
        return pb.ExcuseResponse()

    def _find(self, hello: pb.Hello, context: grpc.ServicerContext) -> ShardHost:
        metadata = context.invocation_metadata()
        if self._security.admits(metadata):
            return self._registry.find(hello, None)
        credential = offered_token(metadata)
        if tokens.run_named_in(credential) != hello.run_id:
            raise ForbiddenError("this credential is for another run")
        return self._registry.find(hello, credential)


class RequireToken(grpc.ServerInterceptor):
    """A run's credential is checked later, since it may get here before the run's shard does."""

    def __init__(self, security: Security) -> None:
        self._security = security

    def intercept_service(self, proceed: Callable[..., Any], call: grpc.HandlerCallDetails) -> Any:
        metadata = call.invocation_metadata
        is_for_a_shard = call.method.startswith("/rainband.v1.ShardService/")
        is_of_a_run = is_for_a_shard and tokens.run_named_in(offered_token(metadata))
        if is_of_a_run or call.method == HEALTH_CHECK or self._security.admits(metadata):
            return proceed(call)
        return grpc.stream_stream_rpc_method_handler(
            lambda _, context: context.abort(grpc.StatusCode.UNAUTHENTICATED, REFUSAL)
        )


def _converse(
    host: ShardHost, caller: Caller, inbox: Inbox, frames: Iterator[bytes]
) -> Generator[bytes, None, Doorbell | None]:
    """Answers requests until they end, or until they move to the doorbell that is returned."""
    session, means, meter = caller.session, host.shard.rule.means, host.meter
    host.set_threads()
    for request, data in map(partial(wire.decode, pb.TrainRequest), frames):
        kind = request.WhichOneof("kind")
        if kind in ("chunk", "stage", "turn"):
            meter.receiving(session, kind == "chunk")
        match kind:
            case "chunk":
                chunk = request.chunk
                if chunk.wants_receipt:
                    yield wire.RECEIPT
                meter.add("bytes_in", len(data))
                inbox.write(chunk, data)
                if means and chunk.part == wire.GRADIENT:
                    means.arrived(session, chunk.offset, covered(chunk, data))
            case "offer":
                values = inbox.gradient(request.offer.segment)
                host.shard.means.offer(session, request.offer, values)
            case "withdraw":
                if means:
                    means.release(session)
                inbox.withdraw()
            case "mean":
                yield from _counted(meter, _mean(host, caller, inbox, request.mean))
            case "share":
                yield from _frames(pb.Reply(shared=inbox.share(request.share)), None)
            case "doorbell":
                doorbell = dial(request.doorbell)
                yield from _frames(pb.Reply(server_pid=os.getpid() if doorbell else 0), None)
                if doorbell:
                    return doorbell
            case _:
                yield from _counted(meter, _frames(*_answer(host, caller, request)))
    return None


def _is_out_of_memory(error: Exception) -> bool:
    """PyTorch's allocator raises a plain RuntimeError, in the same words as the system."""
    return isinstance(error, MemoryError) or "allocate memory" in str(error)


def _counted(meter: Meter, frames: Iterator[bytes]) -> Iterator[bytes]:
    for frame in frames:
        meter.add("bytes_out", len(frame))
        yield frame


def _mean(
    host: ShardHost, caller: Caller, inbox: Inbox, request: pb.MeanRequest
) -> Iterator[bytes]:
    target = inbox.segment(wire.GRADIENT, request.segment) if request.segment else None
    reply = yield from host.shard.means.send(request.step, target, partial(host.check, caller))
    yield from _frames(reply, None)


def _answer(
    host: ShardHost, caller: Caller, request: pb.TrainRequest
) -> tuple[pb.Reply, Outgoing | None]:
    kind = request.WhichOneof("kind")
    if kind == "turn" and isinstance(host, LeaderHost):
        return host.turn(caller, request.turn)
    if kind == "outputs" and isinstance(host, LeaderHost):
        return host.carry_outputs(caller, request.outputs), None
    if kind == "stage" and isinstance(host, FollowerHost):
        host.stage(caller, request.stage)
        return pb.Reply(), None
    if kind == "lookup":
        return pb.Reply(), host.look_up(caller, request.lookup)
    if kind == "pull":
        outgoing = host.pull(caller, request.pull)
        return pb.Reply(commit=host.shard.commit), outgoing
    raise SpecError(f"shard {host.assignment.shard} does not take {kind or 'an empty message'}")


def _frames(reply: pb.Reply, outgoing: Outgoing | None) -> Iterator[bytes]:
    if outgoing is not None:
        outgoing.write_shared()
        reply.version = outgoing.version
        reply.parts.extend(outgoing.parts)
    yield pb.TrainResponse(reply=reply).SerializeToString()
    yield from outgoing or ()
