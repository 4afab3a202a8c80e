"""The SDK's way into a cluster: its runs, sweeps, nodes, registered models and users."""

import os
import time
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, get_args

from rainband.calls.admission import describe_caller
from rainband.calls.backup import back_up, back_up_to_store
from rainband.calls.connection import Connection
from rainband.calls.login import Login
from rainband.calls.submission import Submission
from rainband.errors import NotFoundError, SpecError, StateError, WaitTimeoutError
from rainband.handle import Run
from rainband.records import Machine, Mirror, ModelInfo, Node, RunInfo, RunState, SweepInfo, User
from rainband.rpc import decode, tokens
from rainband.rpc.address import DEFAULT_COORDINATOR, Address
from rainband.security import Security
from rainband.spec.files import Source, make_spec
from rainband.spec.limits import check_model_name
from rainband.spec.sweep import SweepSource, make_sweep
from rainband.stores import url_in
from rainband.sweep_handle import Sweep, read_sweep
from rainband.v1 import access_pb2, run_pb2, sweep_pb2
from rainband.v1 import control_pb2 as pb
from rainband.v1.access_pb2_grpc import AccessServiceStub
from rainband.v1.control_pb2_grpc import ControlServiceStub

_PAGE_SIZE = 200
_POLL_SECONDS = 0.1


class Client:
    """A link to a coordinator, made at the first call. One client may serve several threads.

    The address defaults to `RAINBAND_ADDRESS`, then to that of `rainband login`, then to this
    machine. Credentials that are not given come from `security`, which defaults to the
    `RAINBAND_TOKEN` and `RAINBAND_TLS_*` variables, and then from a login to the same address.
    With no TLS, an address beyond loopback needs `insecure`, or `RAINBAND_INSECURE=1`.
    Watches and transfers wait `patience` seconds for a coordinator that has gone away.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        tls_ca: str | os.PathLike[str] | None = None,
        tls_cert: str | os.PathLike[str] | None = None,
        tls_key: str | os.PathLike[str] | None = None,
        insecure: bool | None = None,
        security: Security | None = None,
        patience: float = 300.0,
    ) -> None:
        login = Login.find()
        default = str(login.address) if login else DEFAULT_COORDINATOR
        default = os.environ.get("RAINBAND_ADDRESS") or default
        parsed = Address.parse(default if address is None else address)
        security = security or Security.from_environment()
        security = replace(
            security,
            token=security.token if token is None else token,
            tls_ca=Path(tls_ca) if tls_ca else security.tls_ca,
            tls_cert=Path(tls_cert) if tls_cert else security.tls_cert,
            tls_key=Path(tls_key) if tls_key else security.tls_key,
            insecure=security.insecure if insecure is None else insecure,
        )
        if login and login.address == parsed:
            security = login.complete(security)
        self.address = str(parsed)
        self._connection = Connection(parsed, security, patience)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends this client and its run handles. The runs themselves go on."""
        self._connection.close()

    # Runs.

    def submit(self, source: Source | Submission, **keys: object) -> Run:
        """Queues a run of a `RunSpec`, a model file, a spec file, or a registered model's name.

        `keys` override the spec's, as for `rainband.train`. The model file is checked here, and
        sent with its neighbours, or its project, and its weights. A retry never makes a second run.
        """
        submission = Submission.of(source, keys, lambda name: self.model(name).spec)
        secrets = submission.secrets()

        def requests(key: str) -> Iterator[pb.SubmitRunRequest]:
            (header := submission.header(key)).secrets.update(secrets)
            return submission.requests(pb.SubmitRunRequest, header)

        reply = self._connection.upload(self._stub.SubmitRun, requests, submission.size)
        return Run(self._connection, decode.run_info(reply.run))

    def run(self, name_or_id: str) -> Run:
        """The run with this name, this id, or an id that starts this way."""
        reply = self._connection.call(self._stub.GetRun, pb.GetRunRequest(run=name_or_id))
        return Run(self._connection, decode.run_info(reply.run))

    def runs(
        self,
        limit: int | None = None,
        *,
        states: Collection[RunState] = (),
        model: str | None = None,
    ) -> list[RunInfo]:
        """The cluster's runs, newest first: all of them, or the first `limit`.

        `states` keeps only those in one of them, and `model` only those of a registered model.
        """
        request = pb.ListRunsRequest(states=map(_state_number, states), model_name=model or "")
        runs: list[RunInfo] = []
        while limit is None or len(runs) < limit:
            request.page_size = _PAGE_SIZE if limit is None else min(_PAGE_SIZE, limit - len(runs))
            page = self._connection.call(self._stub.ListRuns, request)
            runs += map(decode.run_info, page.runs)
            request.page_token = page.next_page_token
            if not page.next_page_token:
                break
        return runs

    # Sweeps.

    def sweep(self, source: SweepSource, **keys: object) -> Sweep:
        """Starts a sweep, from a sweep file or the same keys in a dict. It outlives this client.

        `keys` override the file's. Every trial is validated before anything is sent.
        """
        spec = make_sweep(source, keys)
        submission = Submission.prepare(spec.first_trial())
        secrets = submission.secrets()

        def requests(key: str) -> Iterator[sweep_pb2.SubmitSweepRequest]:
            header = submission.header(key)
            header.spec_json = spec.to_json()
            header.secrets.update(secrets)
            return submission.requests(sweep_pb2.SubmitSweepRequest, header)

        method = self._connection.sweep_stub.SubmitSweep
        reply = self._connection.upload(method, requests, submission.size)
        return Sweep(self._connection, decode.sweep_info(reply.sweep))

    def find_sweep(self, name_or_id: str) -> Sweep:
        """The sweep with this name, this id, or an id that starts this way."""
        return Sweep(self._connection, read_sweep(self._connection, name_or_id))

    def sweeps(self, limit: int | None = None) -> list[SweepInfo]:
        """The cluster's sweeps without their trials, newest first."""
        request = sweep_pb2.ListSweepsRequest(limit=min(max(limit or 0, 0), 2**32 - 1))
        replies = self._connection.read(self._connection.sweep_stub.ListSweeps, request)
        return [decode.sweep_info(reply.sweep) for reply in replies][:limit]

    # Nodes.

    def nodes(self) -> list[Node]:
        """The workers and parameter servers that are attached now."""
        reply = self._connection.call(self._stub.ListNodes, pb.ListNodesRequest())
        return [decode.node(node) for node in reply.nodes]

    def drain(self, name_or_id: str, *, wait: bool = True, timeout: float = 300.0) -> Node:
        """Moves all work off a node, losing none, and gives it no more until it is restarted.

        With `wait`, it returns once the node is empty and can be shut down.
        """
        request = pb.DrainNodeRequest(node=name_or_id)
        node = decode.node(self._connection.call(self._stub.DrainNode, request).node)
        deadline = time.monotonic() + timeout
        while wait and node.runs:
            if time.monotonic() > deadline:
                raise WaitTimeoutError(
                    f"{node.name} still serves {', '.join(node.run_names)} after {timeout:g} s"
                )
            time.sleep(_POLL_SECONDS)
            gone = replace(node, runs=(), run_names=())
            node = next((other for other in self.nodes() if other.id == node.id), gone)
        return node

    def undrain(self, name_or_id: str) -> Node:
        """Lets a drained node take work again."""
        request = pb.DrainNodeRequest(node=name_or_id, undo=True)
        return decode.node(self._connection.call(self._stub.DrainNode, request).node)

    # Registered models.

    def add_model(
        self,
        name: str,
        source: Source,
        /,
        *,
        description: str = "",
        replace: bool = False,
        **keys: object,
    ) -> ModelInfo:
        """Stores the code and the spec of `source`, so that `submit(name)` starts a run of it."""
        check_model_name(name)
        submission = Submission.prepare(make_spec(source, keys))

        def requests(key: str) -> Iterator[pb.AddModelRequest]:
            header = pb.Registration(
                name=name,
                description=description,
                submission=submission.header(key),
                replace=replace,
            )
            return submission.requests(pb.AddModelRequest, header)

        reply = self._connection.upload(self._stub.AddModel, requests, submission.size)
        return decode.model(reply.model)

    def model(self, name: str) -> ModelInfo:
        """The registered model of this name."""
        reply = self._connection.call(self._stub.GetModel, pb.GetModelRequest(name=name))
        return decode.model(reply.model)

    def models(self) -> list[ModelInfo]:
        """The registered models, by name."""
        replies = self._connection.read(self._stub.ListModels, pb.ListModelsRequest())
        return [decode.model(reply.model) for reply in replies]

    def remove_model(self, name: str) -> None:
        """Its runs stay, and can still be resumed."""
        request = pb.RemoveModelRequest(name=name)
        self._connection.call(self._stub.RemoveModel, request, done_if=NotFoundError)

    # Users and machines. Only admins can change them.

    def whoami(self) -> User:
        """The user that this client's token stands for."""
        return decode.copied(User, describe_caller(self._connection).user)

    def browser_ca(self) -> str:
        """For a browser to import, in PEM format. It can vouch only for the coordinator's hosts."""
        if not (pem := describe_caller(self._connection).browser_ca):
            raise StateError(
                "this coordinator does not have the key of a CA; if rainband certs made its "
                "certificate NAME.pem, import the NAME-browser-ca.pem beside that"
            )
        return pem

    def users(self) -> list[User]:
        """`admin`, who is the cluster's own token, and then the others by name."""
        reply = self._connection.call(self._access.ListUsers, access_pb2.ListUsersRequest())
        return [decode.copied(User, user) for user in reply.users]

    def add_user(self, name: str, *, admin: bool = False) -> str:
        """Gives the user's token, of which the coordinator keeps only a hash."""
        token = tokens.new(tokens.USER)
        request = access_pb2.AddUserRequest(name=name, is_admin=admin, token=token)
        self._connection.call(self._access.AddUser, request)
        return token

    def remove_user(self, name: str) -> None:
        """Ends their tokens, console sessions and invitations. What they own stays."""
        request = access_pb2.RemoveUserRequest(name=name)
        self._connection.call(self._access.RemoveUser, request, done_if=NotFoundError)

    def invite(
        self,
        user: str | None = None,
        *,
        admin: bool = False,
        hours: float = 24,
        uses: int | None = None,
        advertise: str | None = None,
    ) -> str:
        """An invitation for `rainband join`, which admits `uses` machines or any number.

        With `user`, who is added if new, it is for one `rainband login` instead.
        """
        if (admin and not user) or (uses and user):
            raise SpecError("--admin is for inviting a --user, and --uses for inviting machines")
        request = access_pb2.InviteRequest(
            user=user or "",
            is_admin=admin,
            seconds=3_600 * hours,
            uses=uses or 0,
            address=advertise or "",
        )
        return str(self._connection.call(self._access.Invite, request).invitation)

    def cancel_invitations(self) -> None:
        """All of them. Those who have used one stay."""
        request = access_pb2.CancelInvitationsRequest()
        self._connection.call(self._access.CancelInvitations, request)

    def machines(self) -> list[Machine]:
        """Those that have joined, by name, whether or not they are up."""
        request = access_pb2.ListMachinesRequest()
        reply = self._connection.call(self._access.ListMachines, request)
        return [decode.copied(Machine, each, nodes=tuple(each.nodes)) for each in reply.machines]

    def revoke_machine(self, name: str) -> None:
        """Ends its credential and the invitation that it used. Its nodes are lost at once."""
        request = access_pb2.RevokeMachineRequest(name=name)
        self._connection.call(self._access.RevokeMachine, request, done_if=NotFoundError)

    # The whole state.

    def backup(self, folder: str | os.PathLike[str]) -> list[str]:
        """Copies the coordinator's state to a new or an empty folder, which can be a `--state`.

        It may be a URL, which `--restore` takes. Runs go on meanwhile. Gives a sentence for each
        file that was damaged already.
        """
        if url := url_in(folder):
            return back_up_to_store(self._connection, url.rstrip("/"))
        return back_up(self._connection, Path(folder))

    def mirror(self) -> Mirror | None:
        """How current the coordinator's `--mirror` is, if it has one."""
        reply = self._connection.call(self._stub.ListNodes, pb.ListNodesRequest())
        return decode.mirror(reply.mirror) if reply.HasField("mirror") else None

    @property
    def _stub(self) -> ControlServiceStub:
        return self._connection.stub

    @property
    def _access(self) -> AccessServiceStub:
        return self._connection.access_stub


def _state_number(state: str) -> Any:
    if state not in get_args(RunState):
        raise SpecError(f"{state!r} is not a state; those are {', '.join(get_args(RunState))}")
    return decode.enum_number(run_pb2.RunState, state)
