"""The two ports on which a service may be watched: one for Prometheus, and one for probes.

Neither needs the token or uses TLS, since most probes and scrapers cannot. So neither shows
anything that users wrote: runs appear by id.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import grpc
import structlog
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from rainband.errors import RainbandError
from rainband.node.flags import flag
from rainband.rpc.address import Address
from rainband.rpc.channels import SERVER_OPTIONS, bind
from rainband.security import Security

if TYPE_CHECKING:
    from prometheus_client import Metric

log = structlog.get_logger()

READY = "ready"
"""The name under which the health port says whether a service can do its work."""


@dataclass(frozen=True)
class MonitoringFlags:
    metrics: Annotated[
        str | None, flag("metrics", "Serve Prometheus metrics, without the token.", "HOST:PORT")
    ] = None
    health: Annotated[
        str | None, flag("health", "Answer gRPC health checks, without the token.", "HOST:PORT")
    ] = None

    def serve(self, collect: Callable[[], Iterable["Metric"]], ready: Callable[[], bool]) -> None:
        """Both are called from other threads, for as long as the process lives."""
        if self.metrics:
            _serve_metrics(Address.parse(self.metrics, default_port=9470), collect)
        if self.health:
            _Probes(ready).serve(Address.parse(self.health, default_port=7472))


@dataclass(frozen=True)
class _Collector:
    collect: Callable[[], Iterable["Metric"]]


def _serve_metrics(address: Address, collect: Callable[[], Iterable["Metric"]]) -> None:
    import prometheus_client

    registry = prometheus_client.CollectorRegistry()
    prometheus_client.ProcessCollector(registry=registry)
    registry.register(_Collector(collect))
    try:
        server, _ = prometheus_client.start_http_server(address.port, address.host, registry)
    except OSError as error:
        raise RainbandError(f"cannot serve metrics on {address}: {error.strerror}") from None
    log.info("serving metrics", address=str(Address(address.host, server.server_port)))


class _Probes(health.HealthServicer):
    def __init__(self, ready: Callable[[], bool]) -> None:
        super().__init__()
        self._ready = ready

    def serve(self, address: Address) -> None:
        # The two refer to each other, which keeps the server from being collected, and so stopped.
        self._server = grpc.server(ThreadPoolExecutor(2), options=SERVER_OPTIONS)
        health_pb2_grpc.add_HealthServicer_to_server(self, self._server)
        bound = bind(self._server, address, Security(insecure=True))
        self._server.start()
        log.info("answering probes", address=str(bound))

    def Check(self, request: Any, context: Any) -> Any:
        status = health_pb2.HealthCheckResponse
        self.set(READY, status.SERVING if self._ready() else status.NOT_SERVING)
        return super().Check(request, context)
