"""The reference pages name everything, and their examples work."""

import dataclasses
import re
import shutil

import grpc
import pytest
import typer
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import rainband
from rainband.cli.app import app
from rainband.rpc.channels import open_channel
from rainband.security import Security
from rainband.v1 import access_pb2, control_pb2, sweep_pb2
from tests.support.pages import ROOT, blocks, page, run_shell


def commands(command, path=()):
    if path:
        yield " ".join(path), command
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, (*path, name))


def test_every_command_and_flag_is_on_the_page():
    text = page("docs/cli.md")
    shared = text[: text.index("## Commands")]
    for name, command in commands(typer.main.get_command(app)):
        [row] = re.findall(rf"^\| `{name}(?: [A-Z][^`]*)?` \|.*", text, re.MULTILINE)
        own = text.partition(f"### Flags of `{name}`\n")[2].partition("\n#")[0]
        for parameter in command.params:
            for flag in (parameter.secondary_opts or parameter.opts)[:1]:
                assert flag[0] != "-" or f"`{flag}" in row + own + shared, (name, flag)


def test_every_public_name_of_the_sdk_is_on_the_page():
    text = page("docs/sdk.md")
    for name in rainband.__all__:
        assert re.search(rf"`{name}\b", text), name
        kind = getattr(rainband, name)
        if dataclasses.is_dataclass(kind) or kind.__module__.endswith(
            ("client", "handle", "local")
        ):
            fields = getattr(kind, "__dataclass_fields__", ())
            for member in [*vars(kind), *fields]:
                assert member[0] == "_" or re.search(rf"`{member}\b", text), (name, member)


def test_every_call_is_on_the_protocol_page():
    for file in (access_pb2, control_pb2, sweep_pb2):
        [service] = file.DESCRIPTOR.services_by_name.values()
        for method in service.methods:
            assert f"`{method.name}`" in page("docs/protocol.md")


@pytest.fixture
def project(rig, tmp_path):
    shutil.copy(ROOT / "examples" / "digits.py", tmp_path)
    return tmp_path


@pytest.mark.long
def test_the_examples_of_the_commands_run(project):
    output = run_shell("".join(blocks("docs/cli.md", "sh")), project)
    assert "first stopped: " in output
    assert (project / "snapshot" / "model.safetensors").exists()


@pytest.mark.long
def test_the_examples_of_the_sdk_run(project, capsys):
    exec("".join(blocks("docs/sdk.md", "python")), {})
    assert "completed" in capsys.readouterr().out
    assert (project / "runs" / "digits" / "model.safetensors").exists()


def test_services_answer_health_checks_and_reflection_needs_the_token(rig):
    server = next(node.address for node in rig.client.nodes() if node.role == "server")
    for address, name in ((rig.cluster.address, "ControlService"), (server, "ShardService")):
        service = f"rainband.v1.{name}"
        with open_channel(address, Security(rig.cluster.token)) as channel:
            mirror = ProtoReflectionDescriptorDatabase(channel)
            assert service in mirror.get_services()
            assert name in [each.name for each in mirror.FindFileContainingSymbol(service).service]
        with open_channel(address, Security("wrong")) as channel:
            request = health_pb2.HealthCheckRequest(service=service)
            reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=30)
            assert reply.status == reply.SERVING
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                ProtoReflectionDescriptorDatabase(channel).get_services()
