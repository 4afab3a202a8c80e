"""`run.files` while the lead cannot reach the coordinator, with a real server as shard 0."""

import os
import socket
from contextlib import ExitStack, closing

import psutil
import pytest

from rainband.job import returned
from rainband.node.run_files import RunFiles
from rainband.rpc.address import Address
from rainband.security import Security
from rainband.trainer.files import returned as files
from rainband.trainer.files.relay import Relay
from tests.chaos.rig import frozen
from tests.e2e.test_returned_files import append, contents, write
from tests.support.by_hand import Services
from tests.support.raw import RawRun
from tests.support.waiting import wait_for

pytestmark = pytest.mark.long

TOKEN = "secret"


@pytest.fixture(scope="module")
def coordinator(tmp_path_factory):
    with Services(tmp_path_factory.mktemp("relayed"), RAINBAND_TOKEN=TOKEN) as services:
        coordinator = services.coordinator()
        services.start("ps", "--coordinator", coordinator.address)
        yield coordinator


class Scene(ExitStack):
    """A run that has a shard 0, and any number of workers' folders."""

    def __init__(self, coordinator, folder):
        super().__init__()
        self.address, self.folder, self.is_leaving = coordinator.address, folder, False
        self.raw = self.enter_context(RawRun(self.address, TOKEN))
        self.raw.session()
        self.callback(setattr, self, "is_leaving", True)

    def lead(self, name, address=None):
        address, security = Address.parse(address or self.address), Security(TOKEN)
        remote = RunFiles(lambda: address, security, self.raw.run.id, lambda: self.is_leaving)
        assignment = self.raw.seats[0].assignment
        relay = Relay(security, lambda: assignment)
        worker = files.ReturnedFiles(self.folder / name / "files", remote, relay)
        worker.take_over()
        return worker

    def cut_off_lead(self, name):
        """Its calls to the coordinator go to a port that never answers."""
        silent = self.enter_context(closing(socket.create_server(("127.0.0.1", 0))))
        return self.lead(name, f"127.0.0.1:{silent.getsockname()[1]}")

    def stored(self):
        self.raw.run.save_files(self.folder / "out")
        return contents(self.folder / "out" / "files")


@pytest.fixture
def scene(coordinator, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_CONTACT_SECONDS", 1.0)
    with Scene(coordinator, tmp_path) as scene:
        yield scene


def send(lead):
    lead.send()
    lead._relayer.wait()


def test_a_new_lead_starts_from_what_shard_0_holds_and_fetches_the_rest_later(scene, coordinator):
    first = scene.lead("a")
    write(first, {"log": b"1\n", "best": b"1", "old": b"x", "quiet": b"q", "rare": b"1\n"})
    first.flush()
    big = os.urandom(2_500_000)
    with frozen([psutil.Process(coordinator.process.pid)]):
        write(first, {"a": b"on its way"})
        send(first)  # it is not called again once the coordinator is back, as if it had died
        append(first, "log", b"2\n")
        write(first, {"best": b"2", "big": big})
        (first.path / "old").unlink()
        send(first)
        second = scene.lead("b")
        assert contents(second.path).keys() == {"a", "log", "best", "big"}
        append(second, "log", b"3\n")
        append(second, "rare", b"3\n")
        write(second, {"best": b"3"})
        send(second)
    second.flush()
    expected = {"log": b"1\n2\n3\n", "best": b"3", "big": big, "quiet": b"q", "rare": b"3\n"}
    expected |= {"a": b"on its way"}
    assert scene.stored() == expected | {"rare.earlier-1": b"1\n"}
    assert contents(second.path).items() >= expected.items()


def test_the_files_of_a_lead_that_is_cut_off_arrive_through_shard_0(scene):
    lead = scene.cut_off_lead("a")
    for step in b"123":
        append(lead, "log", bytes([step]))
        write(lead, {"best": bytes([step]), f"step-{chr(step)}": b""})
        (lead.path / f"step-{chr(step - 1)}").unlink(missing_ok=True)
        send(lead)
    wait_for(lambda: scene.stored() == {"log": b"123", "best": b"3", "step-3": b""})


def test_a_file_that_is_too_large_for_shard_0_gets_a_line_and_the_rest_go(
    scene, monkeypatch, capsys
):
    monkeypatch.setattr(returned, "MAX_RELAYED_BYTES", 10)
    lead = scene.cut_off_lead("a")
    write(lead, {"large": bytes(11), "small": b"1"})
    send(lead)
    assert "run.files/large is only on this worker" in capsys.readouterr().out
    wait_for(lambda: scene.stored() == {"small": b"1"})
