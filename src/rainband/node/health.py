"""gRPC's standard health checking and reflection, so that probes and tools need no stubs."""

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

_SERVING = health_pb2.HealthCheckResponse.SERVING


def announce(server: grpc.Server, *services: str) -> None:
    """`services` are full names. Each is reported as serving, and so is the empty name."""
    checker = health.HealthServicer()
    for name in services:
        checker.set(name, _SERVING)
    _add(server, checker, services)


async def announce_async(server: grpc.aio.Server, *services: str) -> None:
    checker = health.aio.HealthServicer()
    for name in services:
        await checker.set(name, _SERVING)
    _add(server, checker, services)


def _add(
    server: grpc.Server | grpc.aio.Server,
    checker: health_pb2_grpc.HealthServicer,
    services: tuple[str, ...],
) -> None:
    health_pb2_grpc.add_HealthServicer_to_server(checker, server)
    names = [*services, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)
