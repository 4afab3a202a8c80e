"""The SDK's way into a cluster: submit runs, find them, and see the nodes."""

import os
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Self

from rainband import decode
from rainband.address import COORDINATOR_PORT, Address
from rainband.connection import Connection, transfer_seconds
from rainband.handle import Run
from rainband.records import Node, RunInfo
from rainband.security import Security
from rainband.spec import RunSpec
from rainband.submission import Submission
from rainband.v1 import control_pb2

_PAGE_SIZE = 100


class Client:
    """A link to a coordinator, made at the first call. One client may serve several threads.

    The address defaults to `RAINBAND_ADDRESS`, then to this machine. Credentials that are not
    given come from `security`, which defaults to the `RAINBAND_TOKEN` and `RAINBAND_TLS_*`
    variables. Watches and transfers wait `patience` seconds for a coordinator that has gone away.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        tls_ca: str | os.PathLike[str] | None = None,
        tls_cert: str | os.PathLike[str] | None = None,
        tls_key: str | os.PathLike[str] | None = None,
        security: Security | None = None,
        patience: float = 300.0,
    ) -> None:
        default = os.environ.get("RAINBAND_ADDRESS") or f"127.0.0.1:{COORDINATOR_PORT}"
        parsed = Address.parse(default if address is None else address)
        security = security or Security.from_environment()
        security = replace(
            security,
            token=security.token if token is None else token,
            tls_ca=Path(tls_ca) if tls_ca else security.tls_ca,
            tls_cert=Path(tls_cert) if tls_cert else security.tls_cert,
            tls_key=Path(tls_key) if tls_key else security.tls_key,
        )
        self.address = str(parsed)
        self._connection = Connection(parsed, security, patience)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends this client and its run handles. The runs themselves go on."""
        self._connection.close()

    def submit(self, spec: RunSpec | Submission) -> Run:
        """Checks the model file, sends it with its neighbours and weights, and queues a run."""
        submission = spec if isinstance(spec, Submission) else Submission.prepare(spec)
        connection = self._connection
        if not connection.answered:
            self.nodes()  # an upload's deadline is too long a wait to learn of a wrong address
        key = uuid.uuid4().hex  # one for all attempts, so that a retry makes no second run
        timeout = transfer_seconds(submission.size)
        reply = connection.retry(
            lambda: connection.stub.SubmitRun(submission.requests(key), timeout=timeout),
            connection.patience,
        )
        return Run(connection, decode.run_info(reply.run))

    def run(self, name_or_id: str) -> Run:
        """The run with this name, this id, or an id that starts this way."""
        request = control_pb2.GetRunRequest(run=name_or_id)
        reply = self._connection.call(self._connection.stub.GetRun, request)
        return Run(self._connection, decode.run_info(reply.run))

    def runs(self, limit: int | None = None) -> list[RunInfo]:
        """The cluster's runs, newest first: all of them, or the first `limit`."""
        runs: list[RunInfo] = []
        token = ""
        while limit is None or len(runs) < limit:
            size = _PAGE_SIZE if limit is None else min(_PAGE_SIZE, limit - len(runs))
            request = control_pb2.ListRunsRequest(page_size=size, page_token=token)
            page = self._connection.call(self._connection.stub.ListRuns, request)
            runs += map(decode.run_info, page.runs)
            if not (token := page.next_page_token):
                break
        return runs

    def nodes(self) -> list[Node]:
        """The workers and parameter servers that are attached now."""
        request = control_pb2.ListNodesRequest()
        reply = self._connection.call(self._connection.stub.ListNodes, request)
        return [decode.node(node) for node in reply.nodes]
