"""gRPC channels and servers, tuned for tensors and guarded by the cluster's token."""

import os
import socket
import time
from contextlib import suppress
from typing import Any, NamedTuple

import grpc

from rainband import errors
from rainband.rpc.address import Address
from rainband.security import Security

CHUNK_BYTES = 1 << 20
"""Of files, and of the parts of a push that lie in no flat buffer."""
MAX_MESSAGE_BYTES = 32 << 20
"""Room for the blueprint of a model with very many tensors."""

REFUSAL = "the token is missing or wrong; set RAINBAND_TOKEN, or use rainband login"
HEALTH_CHECK = "/grpc.health.v1.Health/Check"
_RETRY_SECONDS = 0.1
_PING_SECONDS, _DEAD_LINK_SECONDS = 5, 15
_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.http2.max_frame_size", 4 << 20),
    ("grpc.http2.lookahead_bytes", 8 << 20),
    ("grpc.http2.write_buffer_size", 4 << 20),
    ("grpc.experimental.tcp_read_chunk_size", 1 << 20),
    ("grpc.experimental.tcp_max_read_chunk_size", 4 << 20),
    # Heartbeats to the coordinator find a dead node first. These pings find a dead link that
    # the coordinator cannot see. gRPC's own threads answer them, so a long step is no matter.
    ("grpc.keepalive_time_ms", _PING_SECONDS * 1000),
    # This is also TCP_USER_TIMEOUT: Linux ends a link on which no byte is acknowledged for so long.
    ("grpc.keepalive_timeout_ms", _DEAD_LINK_SECONDS * 1000),
    # An answer queues behind all that is on its way, so its lateness says little about a slow link.
    ("grpc.http2.ping_timeout_ms", 120_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
]
SERVER_OPTIONS = [
    *_OPTIONS,
    ("grpc.so_reuseport", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 1_000),
    ("grpc.http2.max_ping_strikes", 0),
]
_CHANNEL_OPTIONS = [
    *_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),  # retries would buffer a copy of everything sent
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.dns_min_time_between_resolutions_ms", 1_000),
    ("grpc.service_config_disable_resolution", 1),
]

_CODES: dict[type[errors.RainbandError], grpc.StatusCode] = {
    errors.SpecError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.ForbiddenError: grpc.StatusCode.PERMISSION_DENIED,
    errors.AuthError: grpc.StatusCode.UNAUTHENTICATED,
    errors.NotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.StateError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.LimitError: grpc.StatusCode.RESOURCE_EXHAUSTED,
}
_LINK_CODES = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
)
_HUNG_UP = (
    "the connection was closed; if the other side uses TLS, set --tls-ca, "
    "and --tls-cert and --tls-key if it asks for a certificate"
)
_UNRESOLVED = "the host name does not resolve"
_MAX_DETAILS = 2_000  # they travel as metadata, which fails from 8 KB


def status_of(error: errors.RainbandError) -> tuple[grpc.StatusCode, str]:
    """How a service reports an error; `error_of` is the inverse."""
    codes = (code for kind, code in _CODES.items() if isinstance(error, kind))
    return next(codes, grpc.StatusCode.ABORTED), str(error)[:_MAX_DETAILS]


def error_of(error: grpc.RpcError, peer: str) -> errors.RainbandError:
    """`peer` says who was called, as in "the coordinator at host:7470"."""
    code, details = error.code(), error.details() or ""
    if code in _LINK_CODES:
        return errors.UnreachableError(f"cannot reach {peer}: {_link_fault(details)}")
    if code == grpc.StatusCode.UNAUTHENTICATED:
        return errors.AuthError(f"{peer} refused the call: {details}", details)
    if code == grpc.StatusCode.UNIMPLEMENTED:
        return errors.RainbandError(f"{peer} has an older Rainband, which cannot do this")
    kinds = (kind for kind, known in _CODES.items() if known == code)
    return next(kinds, errors.RainbandError)(details)


def never_left(error: grpc.RpcError) -> bool:
    """Whether the call failed for want of a connection, and so cannot have had any effect."""
    details = (error.details() or "").lower()
    return "failed to connect" in details or "resolv" in details


def _link_fault(details: str) -> str:
    """gRPC's account of a failed connection, cut down to its cause."""
    lowered = details.lower()
    closed = _HUNG_UP if "failed to connect" in lowered else "the connection was lost"
    for sign, cause in (
        ("connection refused", "connection refused"),
        ("resolv", _UNRESOLVED),
        ("certificate_required", _HUNG_UP),
        ("certificate", "the TLS certificate was not accepted; check --tls-ca and the host name"),
        ("handshake", "the TLS handshake failed; both sides need matching TLS settings"),
        *((sign, closed) for sign in ("closed", "reset by peer", "broken pipe")),
        ("deadline", "no answer in time"),
    ):
        if sign in lowered:
            return cause
    return details


def open_channel(address: Address | str, security: Security) -> grpc.Channel:
    """A channel whose every call carries the token."""
    address = Address.parse(address) if isinstance(address, str) else address
    security.check_call(address)
    credentials = security.channel_credentials()
    target = f"dns:///{address}"  # so that a host called `unix` is still a host
    if credentials is None:
        channel = grpc.insecure_channel(target, _CHANNEL_OPTIONS)
    else:
        named = [("grpc.ssl_target_name_override", address.tls_name)] if address.tls_name else []
        channel = grpc.secure_channel(target, credentials, [*_CHANNEL_OPTIONS, *named])
    # With an interceptor, grpcio registers a method at its first call, and crashes the process if
    # another thread has closed the channel by then. An unregistered call raises ValueError.
    vars(channel)["_get_registered_call_handle"] = lambda method: None
    return grpc.intercept_channel(channel, _SendToken(security))


def await_reconnection(channel: grpc.Channel) -> None:
    """The pause before another try. It ends when the channel is up, or within a second.

    Older releases of grpcio reconnect only while a call is waiting, so a bare sleep will not do.
    """
    time.sleep(_RETRY_SECONDS)
    with suppress(grpc.RpcError, ValueError):  # the latter if the channel has been closed
        check: Any = channel.unary_unary(HEALTH_CHECK)
        check(b"", timeout=4 * _RETRY_SECONDS, wait_for_ready=True)


def watch_link(connection: socket.socket) -> None:
    """Has Linux end a connection of our own over a dead link, as soon as it ends gRPC's."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_KEEPIDLE, _PING_SECONDS),
        (socket.TCP_KEEPINTVL, _PING_SECONDS),
        (socket.TCP_USER_TIMEOUT, _DEAD_LINK_SECONDS * 1000),
    ):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


def listen(address: Address, security: Security) -> socket.socket:
    """A wildcard stands for both IPv4 and IPv6, as it does in gRPC."""
    security.check_exposure(address)
    takes_both = address.is_wildcard and socket.has_dualstack_ipv6()
    host = "::" if takes_both else address.host
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, address.port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=takes_both
        )
    except OSError as error:
        raise errors.RainbandError(f"cannot listen on {address}: {bind_fault(error)}") from None


def bind_fault(error: OSError) -> str:
    """The system's words for it, without the address that Python adds to them."""
    if error.errno is None:
        return str(error)
    return os.strerror(error.errno) if error.errno > 0 else _UNRESOLVED


def bind(server: grpc.Server | grpc.aio.Server, address: Address, security: Security) -> Address:
    """Makes the server listen, and returns the address with the port that it got."""
    # gRPC reports no reason, and is content with one address of a name that has several.
    listen(address, security).close()
    return Address(address.host, add_port(server, str(address), address, security))


def add_port(
    server: grpc.Server | grpc.aio.Server, target: str, address: Address, security: Security
) -> int:
    """`target` is in gRPC's notation, and serves the callers of `address`."""
    credentials = security.server_credentials()
    try:
        if credentials is None:
            return server.add_insecure_port(target)
        return server.add_secure_port(target, credentials)
    except RuntimeError:
        reason = "the TLS key does not fit the certificate" if credentials else "the port is taken"
        raise errors.RainbandError(f"cannot listen on {address}: {reason}") from None


class _CallDetails(NamedTuple):
    method: str
    timeout: float | None
    metadata: list[tuple[str, str]]
    credentials: grpc.CallCredentials | None
    wait_for_ready: bool | None
    compression: grpc.Compression | None


class _SendToken(
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamUnaryClientInterceptor,
    grpc.StreamStreamClientInterceptor,
):
    """gRPC's own call credentials work only over TLS, and loopback links have none."""

    def __init__(self, security: Security) -> None:
        self._security = security

    def _intercept(self, *arguments: Any, **_: Any) -> Any:
        proceed, call, request = arguments
        metadata = [*(call.metadata or ()), *self._security.metadata()]
        details = _CallDetails(
            call.method, call.timeout, metadata, call.credentials, call.wait_for_ready, None
        )
        return proceed(details, request)

    intercept_unary_unary = intercept_unary_stream = _intercept
    intercept_stream_unary = intercept_stream_stream = _intercept
