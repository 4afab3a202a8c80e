"""What an invitation admits, and the one line that each failure gets."""

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from urllib.parse import urlsplit

import grpc
import pytest
from cryptography import x509

import rainband
from rainband.calls import admission
from rainband.calls.connection import Connection
from rainband.cli import main
from rainband.job.release import VERSION
from rainband.node.attachment import Attachment
from rainband.node.head import Head
from rainband.node.health import announce
from rainband.rpc.address import Address
from rainband.rpc.certificates import hosts_in, name_of_key, new_key
from rainband.rpc.channels import HEALTH_CHECK, bind, open_channel
from rainband.rpc.invitation import Invitation
from rainband.security import Security
from rainband.v1 import access_pb2, control_pb2, node_pb2
from rainband.v1.node_pb2_grpc import NodeServiceStub
from tests.support.by_hand import Services


@pytest.fixture
def fails(capsys, tmp_path, monkeypatch):
    """Gives the only line that the command prints."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))

    def fails(*words):
        with pytest.raises(SystemExit) as exit_:
            main([str(word) for word in words])
        out, err = capsys.readouterr()
        [line] = err.splitlines()
        assert exit_.value.code
        assert not out
        return line

    return fails


@pytest.fixture
def as_machine(team):
    security = team.security(team.enrol("caller"))
    with closing(Connection(Address.parse(team.cluster.address), security, 5)) as connection:
        yield connection


def test_a_damaged_or_misplaced_invitation(team, fails):
    whole = team.admin.invite()
    assert "not an invitation" in fails("join", team.cluster.address)
    assert "not whole" in fails("join", whole[:-1])
    assert "another version of Rainband" in fails("join", whole.replace("/join1", "/join2"))
    assert "is for rainband join" in fails("login", whole)
    mistyped = replace(Invitation.parse(whole), secret=bytes(16))
    assert "cancelled, or is mistyped" in fails("join", mistyped)


def test_an_invitation_that_is_over(team, fails):
    assert "the invitation expired" in fails("join", team.admin.invite(hours=1e-9))
    once, cancelled = team.admin.invite(uses=1), team.admin.invite()
    team.enrol("first", once)
    assert "used up" in fails("join", once)
    team.admin.cancel_invitations()
    assert "cancelled" in fails("join", cancelled)


def test_the_wrong_cluster_never_gets_the_secret(team, fails, tmp_path):
    invitation = Invitation.parse(team.admin.invite(uses=1))
    assert "it has another CA" in fails("join", replace(invitation, pin=bytes(16)))
    with Services(tmp_path) as services:
        plain = Address.parse(services.coordinator().address)
        assert "does not speak TLS" in fails("join", replace(invitation, address=plain))
        assert "rainband up --listen" in fails("invite", "--address", plain)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = replace(invitation, address=Address(*closed.getsockname()))
        assert "Connection refused; check that it runs" in fails("join", nowhere)
    assert team.enrol("still-unused", str(invitation))


@pytest.mark.parametrize("release", ["0.2.0", "9.0.0"])
def test_a_machine_of_another_release(team, fails, monkeypatch, release):
    monkeypatch.setattr(admission, "VERSION", release)
    refusal = fails("join", team.admin.invite())
    assert f"this machine has Rainband {release} and the coordinator has {VERSION}" in refusal


@pytest.mark.parametrize("role", [control_pb2.ROLE_WORKER, control_pb2.ROLE_SERVER])
@pytest.mark.parametrize(("told", "named"), [("", "0.1.0"), ("0.2.0", "0.2.0"), ("9.0.0", "9.0.0")])
def test_a_node_of_another_release_is_refused_and_told_what_to_do(team, role, told, named):
    node = control_pb2.Node(id="other", name="box", role=role, version=told)
    address, security = Address.parse(team.cluster.address), team.security(team.cluster.token)
    attachment = Attachment(
        Head(address), security, node, lambda _: node_pb2.AttachRequest(), print
    )
    with closing(attachment), pytest.raises(rainband.ForbiddenError) as refusal:
        attachment.run()
    assert str(refusal.value) == (
        f"box has Rainband {named} and the coordinator has {VERSION}, but a cluster runs one "
        "release; upgrade whichever is older, and start box again"
    )
    assert "box" not in [node.name for node in team.admin.nodes()]


def test_machines_of_one_name_are_numbered(team):
    for _ in range(2):
        team.enrol("twin")
    assert {"twin", "twin-2"} <= {machine.name for machine in team.bo.machines()}


def test_a_login_gives_a_person_the_address_the_authority_and_a_token(
    team, fails, capsys, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    invitation = team.admin.invite("eve")
    with pytest.raises(SystemExit):
        main(["login", invitation])
    assert capsys.readouterr().out.endswith(" as eve\n")
    assert "used up" in fails("login", invitation)
    with rainband.Client() as eve, rainband.Client(token=team.tokens["bo"]) as bo:
        assert (eve.whoami().name, bo.whoami().name) == ("eve", "bo")
    assert (tmp_path / "rainband" / "login" / "token").stat().st_mode & 0o077 == 0
    with Services(tmp_path, RAINBAND_TOKEN="other") as services:
        elsewhere = services.coordinator().address
        assert "token is missing or wrong" in fails("runs", "--address", elsewhere)
    with pytest.raises(SystemExit):
        main(["logout"])
    assert not list(tmp_path.glob("rainband/login*"))


def test_a_server_is_certified_only_if_calls_arrive_at_it(as_machine):
    with socket.create_server(("127.0.0.1", 0)) as ours, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        certified = [
            bool(admission.certify(as_machine, ours, Address(*each.getsockname()), new_key()[1]))
            for each in (closed, ours)
        ]
    assert certified == [False, True]


def test_a_listener_that_does_not_show_the_key_earns_no_certificate(as_machine):
    with socket.create_server(("127.0.0.1", 0)) as anothers:
        address = str(Address(*anothers.getsockname()))
        request = access_pb2.CertifyRequest(
            version=VERSION, address=address, public_key=new_key()[1]
        )
        reply = as_machine.access_stub.Certify.future(request)
        with anothers.accept()[0] as caller:
            caller.sendall(new_key()[1])
            assert not reply.result().certificate


def test_a_machines_certificate_is_good_for_its_own_name_and_no_address(team, as_machine, tmp_path):
    (key, public), files = new_key(), (tmp_path / "server.pem", tmp_path / "server.key")
    with socket.create_server(("127.0.0.1", 0)) as port:
        files[0].write_bytes(
            admission.certify(as_machine, port, Address(*port.getsockname()), public)
        )
    files[1].write_bytes(key)
    assert hosts_in(files[0]) == [name_of_key(public)]
    server, security = grpc.server(ThreadPoolExecutor(1)), team.security("token")
    announce(server)
    address = bind(server, Address("127.0.0.1", 0), Security(tls_cert=files[0], tls_key=files[1]))
    server.start()

    def answers_as(name):
        called = replace(address, tls_name=name).for_callers
        with open_channel(called, security) as channel, suppress(grpc.RpcError):
            return bool(channel.unary_unary(HEALTH_CHECK)(b"", timeout=30))
        return False

    answers = [answers_as(name) for name in (name_of_key(public), name_of_key(new_key()[1]), "")]
    server.stop(None)
    assert answers == [True, False, False]


def test_a_user_gets_a_limited_ca_under_which_the_console_is_trusted(team):
    limited = team.ada.browser_ca()
    extensions = x509.load_pem_x509_certificate(limited.encode()).extensions
    permitted = extensions.get_extension_for_class(x509.NameConstraints).value.permitted_subtrees
    assert len(permitted) == len(hosts_in(team.cluster.state / "tls" / "head.pem"))
    assert team.request("/runs", tls=ssl.create_default_context(cadata=limited)).status == 401


def test_a_sign_in_link_works_once(team):
    first, second = (f"/?{urlsplit(team.cluster.console_link()).query}" for _ in range(2))
    cookie = team.request(first).headers["Set-Cookie"].partition(";")[0]
    assert team.request(first, Cookie=cookie).headers["Location"] == "/runs"
    team.request("/sign-out", {"": ""}, Cookie=cookie, Sec_Fetch_Site="same-origin")
    again = team.request(first, Cookie=cookie)
    assert (again.status, b"has been used" in again.content) == (401, True)
    assert team.request(second).status == 303


def test_a_machine_cannot_take_anothers_node(team, as_machine):
    attach = NodeServiceStub(as_machine._channel).Attach
    node = control_pb2.Node(id=team.admin.nodes()[0].id, version=VERSION)
    opening = node_pb2.AttachRequest(node=node)
    with pytest.raises(rainband.ForbiddenError, match="another machine's node"):
        as_machine.retry(lambda: next(attach(iter([opening]))), patience=0)
