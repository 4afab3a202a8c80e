"""Nothing that a machine was given, or was shown, works once it has been revoked."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

import grpc
import pytest

import rainband
from rainband.job.release import VERSION
from rainband.node.attachment import Attachment
from rainband.node.head import Head
from rainband.node.run_files import RunFiles
from rainband.rpc import tokens
from rainband.rpc.address import Address
from rainband.rpc.channels import open_channel
from rainband.security import Security, offered_token
from rainband.tensors.layout import Layout
from rainband.v1 import shard_pb2
from rainband.v1.control_pb2 import ROLE_SERVER, Node
from rainband.v1.node_pb2 import AttachRequest, WorkerAssignment
from tests.support.commands import write_model
from tests.support.raw import Seat, Stream
from tests.support.waiting import pause_all, wait_for

# A node that has been revoked raises in its thread.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")

SLOW = """
import time

def compute_loss(model, batch):
    time.sleep(0.05)
    return nn.functional.cross_entropy(model(batch[0]), batch[1])
"""


@pytest.fixture
def stack(team):
    with ExitStack() as stack:
        stack.callback(pause_all, team.admin)
        yield stack


class HeldSeat(Seat):
    """It never describes its data, since any but the real worker's would get it suspended."""

    def _report(self, first):
        return AttachRequest(leaving=self._leaving)


def seat_on(team, stack, machine):
    """A worker of a new machine, once it has been given a run."""
    seat = HeldSeat(Address.parse(team.cluster.address), team.security(team.enrol(machine)))
    stack.callback(seat.leave)
    wait_for(lambda: seat.assignment.credential)
    return seat


def files_of(team, stack, assignment):
    address, security = Address.parse(team.cluster.address), team.security(assignment.credential)
    return stack.enter_context(
        closing(RunFiles(lambda: address, security, assignment.run_id, lambda: True))
    )


def test_a_runs_credential_ends_with_its_machine_whoever_takes_the_name(team, stack, tmp_path):
    team.ada.submit(write_model(tmp_path), gpus_per_worker=1)
    first = seat_on(team, stack, "lent").assignment
    files, revoked = files_of(team, stack, first), threading.Event()
    assert files.read("bundle")

    def pieces():
        yield b"x"
        revoked.wait(60)
        yield "2d711642b726b04401627ca9fbac32f5c8530fb1903cc4db02258717921a4881"

    with ThreadPoolExecutor(1) as pool:
        drafts = partial(team.cluster.state.rglob, "*")
        before = set(drafts())
        begun = pool.submit(files.put_returned, "late", 1, "", pieces)
        wait_for(lambda: begun.done() or set(drafts()) - before)
        team.admin.revoke_machine("lent")
        revoked.set()
        assert isinstance(begun.exception(60), rainband.AuthError)

    second = seat_on(team, stack, "lent").assignment
    assert files_of(team, stack, second).list_returned() == []
    with pytest.raises(rainband.AuthError):
        files.read("bundle")


@pytest.mark.long
def test_a_server_drops_and_refuses_a_revoked_machine_while_the_others_train(team, stack, tmp_path):
    run = team.ada.submit(write_model(tmp_path, SLOW), workers=2, epochs=10_000)
    wait_for(lambda: run.info().steps)
    given = seat_on(team, stack, "guest").assignment
    [address], generation = given.placement.addresses, given.placement.generation
    security = team.security(tokens.for_servers(given.credential, generation))
    channel = stack.enter_context(open_channel(address, security))
    hello = shard_pb2.Hello(run_id=run.id, generation=generation, seat=given.seat + 100)
    hello.layout_checksum = Layout(given.blueprint.parameters).checksum
    stream = stack.enter_context(closing(Stream(channel)))
    assert stream.ask(hello=hello).session

    team.admin.revoke_machine("guest")
    with pytest.raises(grpc.RpcError) as ended:
        stream.read()
    assert ended.value.code() == grpc.StatusCode.CANCELLED
    with pytest.raises(grpc.RpcError) as refused:
        stack.enter_context(closing(Stream(channel))).ask(hello=hello)
    assert refused.value.code() == grpc.StatusCode.UNAUTHENTICATED
    steps = run.info().steps
    wait_for(lambda: run.info().steps > steps)


@pytest.mark.long
def test_what_trainers_show_to_a_machines_server_is_of_no_use_after_it(team, stack, tmp_path):
    shown, given = [], []

    class Listener(grpc.GenericRpcHandler):
        def service(self, call):
            shown.append(offered_token(call.invocation_metadata))
            busy = lambda _, context: context.abort(grpc.StatusCode.NOT_FOUND, "")  # noqa: E731
            return grpc.stream_stream_rpc_method_handler(busy)

    tls, server = team.cluster.state / "tls", grpc.server(ThreadPoolExecutor(2), [Listener()])
    own = Security(tls_cert=tls / "head.pem", tls_key=tls / "head.key").server_credentials()
    address = f"127.0.0.1:{server.add_secure_port('127.0.0.1:0', own)}"
    server.start()
    stack.callback(server.stop, None)
    node = Node(id="s", name="a-server", role=ROLE_SERVER, version=VERSION, memory=1 << 30)
    node.address, security = address, team.security(team.enrol("serving"))
    report = lambda first: AttachRequest()  # noqa: E731
    link = Attachment(
        Head(Address.parse(team.cluster.address)), security, node, report, given.append
    )
    threading.Thread(target=link.run, daemon=True).start()
    stack.callback(link.close)
    wait_for(lambda: given)
    team.admin.drain("server-0")
    stack.callback(team.admin.undrain, "server-0")
    run = team.ada.submit(write_model(tmp_path, SLOW), epochs=10_000)
    wait_for(lambda: shown)

    team.admin.undrain("server-0")
    team.admin.revoke_machine("serving")
    wait_for(lambda: run.info().steps)
    [honest] = (each.address for each in team.admin.nodes() if each.role == "server")
    [credential] = {shard.credential for response in given for shard in response.shards}
    for token in {*shown, credential, tokens.for_servers(credential, 2)}:
        with pytest.raises(rainband.AuthError):
            files_of(team, stack, WorkerAssignment(run_id=run.id, credential=token)).read("bundle")
        with open_channel(honest, team.security(token)) as channel:
            with pytest.raises(grpc.RpcError) as refused:
                Stream(channel).ask(hello=shard_pb2.Hello(run_id=run.id, generation=2))
            assert refused.value.code() == grpc.StatusCode.UNAUTHENTICATED
