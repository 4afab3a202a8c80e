"""A running parameter server: its port, its shards and its link to the coordinator."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import structlog

from rainband.node.attachment import Attachment
from rainband.node.head import Head
from rainband.node.health import announce
from rainband.node.machine import describe_node, import_for_good, keep_freed_memory
from rainband.node.monitoring import MonitoringFlags
from rainband.node.whereabouts import Whereabouts
from rainband.rpc.address import Address, reachable_host
from rainband.rpc.certificates import machine_name_in
from rainband.rpc.channels import SERVER_OPTIONS
from rainband.security import Security
from rainband.v1 import node_pb2
from rainband.v1.control_pb2 import ROLE_SERVER
from rainband_ps.serve import metrics
from rainband_ps.serve.base import ServerContext
from rainband_ps.serve.port import Port
from rainband_ps.serve.registry import Registry
from rainband_ps.serve.servicer import RequireToken, ShardServicer

log = structlog.get_logger()

# Every stream holds a thread, and a barrier with more workers than threads would never open.
# The pool makes threads only as they are needed.
_MAX_STREAMS = 16_384
_HAND_OVER_SECONDS = 20.0


class Server:
    def __init__(
        self,
        head: Head,
        listen: Address,
        advertise: str | None,
        name: str | None,
        security: Security,
    ) -> None:
        keep_freed_memory()
        self._leaving = False
        self._registry = Registry(ServerContext(lambda: head.address, security, self._report_now))
        self._server = grpc.server(
            ThreadPoolExecutor(_MAX_STREAMS),
            interceptors=[RequireToken(security)],
            options=SERVER_OPTIONS,
        )
        announce(self._server, "rainband.v1.ShardService")
        self._port = Port(self._server, listen, security)
        servicer = ShardServicer(self._registry, self._port, security)
        self._server.add_generic_rpc_handlers([servicer.handler()])
        bound = self._port.address
        if advertise:
            bound = Address.parse(advertise, default_port=bound.port)
        tls_name = machine_name_in(security.tls_cert) if security.tls_cert else ""
        self._address = replace(bound, tls_name=tls_name)
        self._node = describe_node(ROLE_SERVER, name)
        self._advertise(bound.host)
        whereabouts = None
        if bound.is_wildcard and not advertise:
            whereabouts = Whereabouts(lambda: reachable_host(head.address), self._advertise)
        self._attachment = Attachment(
            head, security, self._node, self._report, self._registry.obey, whereabouts
        )

    def run(self, monitoring: MonitoringFlags) -> None:
        # torch.optim would import this at the first step, and hold up heartbeats for seconds.
        import_for_good("torch._dynamo")
        self._server.start()
        self._port.open()
        log.info("listening", address=str(self._address))
        monitoring.serve(
            lambda: metrics.collect(self._registry.meters()), lambda: self._attachment.is_attached
        )
        try:
            self._attachment.run()
        finally:
            self._registry.obey(node_pb2.AttachResponse())
            self._server.stop(None)

    def leave(self) -> None:
        """Gives the coordinator time to checkpoint our runs and move them elsewhere."""
        self._leaving = True
        self._report_now()
        while not self._registry.is_empty(_HAND_OVER_SECONDS):
            if not (self._attachment.is_attached and self._registry.is_saving):
                break
        self._attachment.close()

    def _advertise(self, host: str) -> None:
        self._address = replace(self._address, host=host)
        self._node.address = self._address.for_callers

    def _report(self, first: bool) -> node_pb2.AttachRequest:
        request = self._registry.report(first)
        request.leaving = self._leaving
        return request

    def _report_now(self) -> None:
        self._attachment.report_now()
