"""The token, TLS, the rules for binding, and bundles that try to leave their folder."""

import re
import ssl
import stat
from types import SimpleNamespace

import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2
from grpc_health.v1.health_pb2_grpc import HealthStub

import rainband
from rainband.node.flags import CallerFlags
from rainband.rpc.channels import REFUSAL, open_channel
from rainband.security import Security
from rainband.v1 import control_pb2, node_pb2, shard_pb2
from tests.support.by_hand import Services
from tests.support.certificates import Authority
from tests.support.commands import run_train, write_model
from tests.support.raw import submit_unchecked, zipped
from tests.support.waiting import wait_for
from tests.support.web import request

HEALTH_CHECK = "/grpc.health.v1.Health/Check"


def methods(*modules):
    services = [each for module in modules for each in module.DESCRIPTOR.services_by_name.values()]
    return [f"/{each.full_name}/{method.name}" for each in services for method in each.methods]


def listeners(client):
    """The address of the coordinator and of each server, with the methods that it serves."""
    servers = [node.address for node in client.nodes() if node.role == "server"]
    assert len(servers) == 2
    found = dict.fromkeys(servers, methods(shard_pb2, health_pb2))
    return {client.address: methods(control_pb2, node_pb2, health_pb2)} | found


def outcome(channel, method, authorization):
    """Of sending one empty message, which on the wire suits every kind of method."""
    metadata = [("authorization", authorization)] if authorization else []
    call = channel.stream_stream(method)(iter([b""]), metadata=metadata, timeout=30)
    try:
        next(call, None)
    except grpc.RpcError as error:
        return error.code(), error.details()
    finally:
        call.cancel()
    return StatusCode.OK, ""


def plain_channel(address):
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


def flags(tls):
    return [word for key, path in tls.items() for word in (f"--{key.replace('_', '-')}", path)]


def test_every_call_but_the_health_check_needs_the_token(cluster, client):
    token = cluster.token
    wrong = [None, token, "Bearer ", "Bearer wrong", f"Bearer {token[:-1]}", f"Bearer {token}x"]
    for address, served in listeners(client).items():
        with plain_channel(address) as channel:
            for method in served:
                expected = StatusCode.UNAUTHENTICATED, REFUSAL
                if method == HEALTH_CHECK:
                    expected = StatusCode.OK, ""
                assert {outcome(channel, method, each) for each in wrong} == {expected}, method
            assert outcome(channel, served[0], f"Bearer {token}")[0] == StatusCode.INVALID_ARGUMENT


def test_the_token_is_in_no_log_no_stored_file_and_no_trainers_environment(
    cluster, train, tmp_path
):
    changes = """
        import json, os, psutil

        def build_model(params):
            process = psutil.Process()
            with open(params["seen"], "w") as file:
                json.dump([dict(os.environ), process.environ(), process.cmdline()], file)
            return nn.Linear(4, 2)
    """
    seen = tmp_path / "seen.json"
    run = train(write_model(tmp_path, changes), params={"seen": str(seen)}, shards=2)
    assert "PATH" in seen.read_text()
    files = [seen, *cluster.logs.iterdir(), *cluster.state.glob("rainband.db*")]
    files += (cluster.state / "runs" / run.id).glob("*.*")
    assert not [path for path in files if cluster.token.encode() in path.read_bytes()]


def test_a_worker_with_the_wrong_token_says_so_and_ends(cluster, tmp_path):
    with Services(tmp_path, RAINBAND_TOKEN="not-the-token") as services:
        status, line = services.start("worker", "--coordinator", cluster.address).refusal()
    assert status == 1
    assert line.endswith(REFUSAL)


def test_clients_and_services_both_prefer_the_token_file(tmp_path, monkeypatch):
    file = tmp_path / "token"
    file.write_text("from-the-file\n")
    monkeypatch.setenv("RAINBAND_TOKEN", "from-the-variable")
    monkeypatch.setenv("RAINBAND_TOKEN_FILE", str(file))
    assert CallerFlags(file).security().find_token() == "from-the-file"
    assert Security.from_environment().find_token() == "from-the-file"


@pytest.mark.parametrize("name", ["../escaped.py", "a/../../escaped.py", "{folder}/escaped.py"])
def test_a_bundle_that_would_leave_its_folder_is_refused(cluster, tmp_path, name):
    name = name.format(folder=tmp_path)
    with pytest.raises(grpc.RpcError) as caught:
        submit_unchecked(cluster, {}, [zipped({"model.py": "", name: ""})])
    assert caught.value.code() == StatusCode.INVALID_ARGUMENT
    assert f"{name!r} is not a plain path inside the bundle" in caught.value.details()


@pytest.mark.parametrize(("name", "listen"), [("coordinator", "0.0.0.0:0"), ("ps", "[::]:0")])
def test_listening_beyond_loopback_needs_tls_or_insecure(cluster, tmp_path, name, listen):
    joining = ["--coordinator", cluster.address] if name == "ps" else []
    with Services(tmp_path) as services:
        status, line = services.start(name, "--listen", listen, *joining).refusal()
    assert status == 2
    assert f"listening on {listen} " in line
    assert "--tls-cert and --tls-key, or --insecure" in line


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    """Two servers and a worker, with client certificates on every link and no token given."""
    folder = tmp_path_factory.mktemp("secured")
    authority = Authority(folder, "authority")
    own, user = flags(authority.issue("service")), authority.issue("user")
    with Services(folder, XDG_CONFIG_HOME=folder / "config") as services:
        address = services.coordinator(*own, "--tls-client-auth", "--http=127.0.0.1:0").address
        for _ in range(2):
            services.start("ps", "--coordinator", address, *own, "--tls-client-auth")
        services.start("worker", "--coordinator", address, *own)
        token_file = folder / "config/rainband/token"
        token = token_file.read_text().strip()
        with rainband.Client(address, token=token, **user) as client:
            wait_for(lambda: len(client.nodes()) == 3, timeout=110)
            yield SimpleNamespace(
                services=services,
                client=client,
                token=token,
                token_file=token_file,
                user=user,
                stranger=Authority(folder, "another").issue("stranger"),
            )


def test_the_token_that_the_coordinator_makes_is_its_owners_alone(secured):
    assert stat.S_IMODE(secured.token_file.stat().st_mode) == 0o600
    assert len(secured.token) >= 32
    assert not [each for each in secured.services.started if secured.token in each.log.read_text()]


@pytest.mark.parametrize("given", ["flags", "variables"])
def test_a_run_trains_with_tls_on_every_link(secured, tmp_path, monkeypatch, given):
    arguments = ["--address", secured.client.address, "--out", tmp_path / "out", "--shards", 2]
    if given == "flags":
        arguments += flags(secured.user | {"token_file": secured.token_file})
    else:
        monkeypatch.setenv("XDG_CONFIG_HOME", str(secured.token_file.parents[1]))
        for key, path in secured.user.items():
            monkeypatch.setenv(f"RAINBAND_{key.upper()}", str(path))
    model = write_model(tmp_path, "def build_model(): return nn.Linear(4, 1000)")
    done = run_train(model, *arguments, "--batch-size", 8)
    assert done.returncode == 0, done.stderr
    assert "completed: 8 steps, 64 samples" in done.stdout
    assert "shards were asked for" not in done.stderr


def test_no_port_answers_without_a_certificate_from_the_authority(secured):
    def is_answered(address, tls):
        with open_channel(address, Security(secured.token, **tls)) as channel:
            try:
                return bool(HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30))
            except grpc.RpcError:
                return False

    trusting = {"tls_ca": secured.user["tls_ca"]}
    callers = [secured.user, {}, trusting, secured.stranger | trusting]
    for address in listeners(secured.client):
        assert [is_answered(address, tls) for tls in callers] == [True, False, False, False]


@pytest.mark.parametrize(
    ("caller", "advice"),
    [("plaintext", "--tls-ca"), ("no certificate", "--tls-cert"), ("another CA", "--tls-ca")],
)
@pytest.mark.long
def test_a_client_with_the_wrong_tls_settings_gets_one_clear_line(
    secured, tmp_path, caller, advice
):
    tls = {"no certificate": {"tls_ca": secured.user["tls_ca"]}, "another CA": secured.stranger}
    address = secured.client.address
    arguments = "--address", address, "--out", tmp_path / "out", *flags(tls.get(caller, {}))
    done = run_train(write_model(tmp_path), *arguments)
    assert (done.returncode, done.stdout) == (1, "")
    [line] = done.stderr.splitlines()
    assert line.startswith(f"rainband: cannot reach the coordinator at {address}: ")
    assert advice in line


def test_a_certificate_does_not_stand_in_for_the_token(secured):
    with (
        rainband.Client(secured.client.address, token="wrong", **secured.user) as client,
        pytest.raises(rainband.AuthError),
    ):
        client.nodes()


def test_the_console_has_the_coordinators_tls_and_its_rule_for_binding(secured, tmp_path):
    [link] = re.findall(r'"(https://[^"]+)"', secured.services.started[0].log.read_text())
    tls = ssl.create_default_context(cafile=secured.user["tls_ca"])
    token = {"Authorization": f"Bearer {secured.token}"}
    for unfit in (None, tls):
        with pytest.raises((ssl.SSLError, ConnectionError)):
            request(link, "/nodes", tls=unfit, **token)
    tls.load_cert_chain(secured.user["tls_cert"], secured.user["tls_key"])
    assert request(link, "/nodes", tls=tls).status == 401
    assert request(link, "/nodes", tls=tls, **token).status == 200

    taken = link.split("/")[2]
    with Services(tmp_path) as services:
        exposed, second = (
            services.coordinator(f"--http={address}", state=f"state-{number}")
            for number, address in enumerate((":0", taken))
        )
        assert "in the clear" in exposed.refusal()[1]
        assert second.refusal()[1].endswith(f"console on {taken}: address already in use")


def test_a_key_that_does_not_fit_the_certificate_is_one_line(secured, tmp_path):
    mismatched = flags(secured.user | {"tls_key": secured.stranger["tls_key"]})
    with Services(tmp_path) as services:
        status, line = services.coordinator(*mismatched).refusal()
    assert status == 1
    assert line.endswith("the TLS key does not fit the certificate")
