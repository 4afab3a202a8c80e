"""`python -m rainband.probe`: exits with 0 if the service whose RAINBAND_HEALTH we share is ready.

It is what a container's health check runs.
"""

import os
import sys
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc


def main() -> None:
    port = os.environ.get("RAINBAND_HEALTH", ":7472").rpartition(":")[2]
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            request = health_pb2.HealthCheckRequest(service="ready")
            stub: Any = health_pb2_grpc.HealthStub(channel)  # its type stubs list no methods
            reply = stub.Check(request, timeout=5)
        except grpc.RpcError as error:
            sys.exit(f"no answer on port {port}: {error.code().name}")
    if reply.status != reply.SERVING:
        sys.exit("not attached to a coordinator")


if __name__ == "__main__":
    main()
