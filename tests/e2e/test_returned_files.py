"""`run.files` between a lead worker, a real coordinator and a client."""

import errno
import hashlib
import os
import shutil
import time
from contextlib import ExitStack, closing, contextmanager

import pytest

import rainband
from rainband.errors import LimitError, StateError
from rainband.job import returned
from rainband.node.run_files import RunFiles
from rainband.rpc.address import Address
from rainband.security import Security
from rainband.trainer.files import reading
from rainband.trainer.files.relay import Relay
from rainband.trainer.files.returned import ReturnedFiles
from rainband.v1.node_pb2 import WorkerAssignment
from tests.chaos.rig import Rig
from tests.support.commands import write_model
from tests.support.damage import flip_a_bit
from tests.support.web import request


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def write(worker, files):
    for name, data in files.items():
        (worker.path / name).parent.mkdir(parents=True, exist_ok=True)
        (worker.path / name).write_bytes(data)


def append(worker, name, data):
    with (worker.path / name).open("ab") as file:
        file.write(data)


class Scene:
    """A paused run, and any number of workers' folders."""

    def __init__(self, cluster, client, folder):
        self.cluster, self.folder = cluster, folder
        self.run = client.submit(rainband.RunSpec(model=write_model(folder), requires="torch<2"))
        self.run.pause()
        self.remote = RunFiles(
            lambda: Address.parse(cluster.address), Security(token=cluster.token), self.run.id, bool
        )

    def worker(self, name):
        no_server = Relay(Security(), WorkerAssignment)
        return ReturnedFiles(self.folder / name / "files", self.remote, no_server)

    def lead(self, name, files=None):
        worker = self.worker(name)
        write(worker, files or {})
        worker.take_over()
        worker.flush()
        return worker

    def stored(self):
        self.run.save_files(self.folder / "out")
        return contents(self.folder / "out" / "files")

    def blob(self, data):
        return next(self.cluster.state.glob(f"runs/{self.run.id}/files/*/{sha256(data)}"))

    def close(self):
        self.remote.close()


def sha256(data):
    return hashlib.sha256(data).hexdigest()


@pytest.fixture
def scene(cluster, client, tmp_path):
    with closing(Scene(cluster, client, tmp_path)) as scene:
        yield scene


def test_what_the_lead_writes_changes_and_deletes_arrives(scene):
    files = {"log.txt": b"1\n", "empty": b"", "ünï/cödé/big.bin": os.urandom(2_500_000)}
    lead = scene.lead("a", files | {"old/ckpt": b"x"})
    assert scene.stored() == files | {"old/ckpt": b"x"}
    append(lead, "log.txt", b"2\n")
    shutil.rmtree(lead.path / "old")
    write(lead, {"old": b"a file now"})
    lead.flush()
    assert scene.stored() == files | {"log.txt": b"1\n2\n", "old": b"a file now"}


def test_only_the_lead_sends(scene):
    other, former = scene.worker("a"), scene.lead("b", {"kept": b"1"})
    former.step_down()
    for worker in (other, former):
        write(worker, {"stray": b"x"})
        worker.send()
        worker.flush()
    assert scene.stored() == {"kept": b"1"}


def test_a_rewrite_of_the_same_size_is_noticed_at_once(scene):
    lead = scene.lead("a")
    for digit in b"0123":
        write(lead, {"step": bytes([digit])})
        lead.send()
    lead.flush()
    assert scene.stored() == {"step": b"3"}


def test_the_lead_can_pass_back_and_forth_without_losing_a_line(scene):
    first = scene.lead("a", {"log.txt": b"1\n", "gone": b"x"})
    with (first.path / "log.txt").open("ab", buffering=0) as held_open:
        first.step_down()
        second = scene.lead("b")
        append(second, "log.txt", b"2\n")
        (second.path / "gone").unlink()
        second.flush()
        second.step_down()
        first.take_over()
        held_open.write(b"3\n")
    first.flush()
    assert scene.stored() == contents(first.path) == {"log.txt": b"1\n2\n3\n"}


def test_a_new_leads_own_file_keeps_its_name_and_the_stored_one_is_kept_too(scene):
    scene.lead("a", {"log.txt": b"a\n", "same": b"s", "longer": b"1"}).step_down()
    own = {"log.txt": b"b\n", "same": b"s", "longer": b"12"}
    second = scene.lead("b", own)
    assert scene.stored() == own | {"log.earlier-1.txt": b"a\n"}
    write(second, own := {"log.txt": b"c\n", "same": b"t", "longer": b"3"})
    second.flush()
    assert scene.stored() == own | {"log.earlier-1.txt": b"a\n"}


def test_a_new_lead_with_a_full_disk_replaces_and_deletes_nothing(scene, monkeypatch, capsys):
    def fill_the_disk(remote, name, target):
        target.write_bytes(b"1")
        raise OSError(errno.ENOSPC, "No space left on device")

    scene.lead("a", {"log.txt": b"1\n2\n", "best": b"old", "other": b"x"}).step_down()
    monkeypatch.setattr(RunFiles, "fetch_returned", fill_the_disk)
    second = scene.lead("b")
    assert "run.files/log.txt was not fetched: No space left" in capsys.readouterr().out
    write(second, {"log.txt": b"3\n", "best": b"new"})
    second.flush()
    (second.path / "best").unlink()
    append(second, "log.txt", b"4\n")
    second.flush()
    earlier = {"log.earlier-1.txt": b"1\n2\n", "best.earlier-1": b"old"}
    assert scene.stored() == earlier | {"log.txt": b"3\n4\n", "other": b"x"}


def test_versions_may_arrive_twice_and_in_any_order(scene):
    def put(data, **history):
        scene.remote.put_returned("best", len(data), history, lambda: [data, sha256(data)])

    put(b"third", a=2, b=1)
    put(b"first", a=1)
    put(b"second", a=2)
    scene.remote.remove_returned("best", {"a": 3})
    assert scene.stored() == {"best": b"third"}
    scene.remote.remove_returned("best", {"a": 2, "b": 2})
    put(b"third", a=2, b=1)
    assert scene.stored() == {}


def test_a_former_lead_that_flushes_late_and_its_successor_both_keep_their_lines(scene):
    first = scene.lead("a", {"log.txt": b"1\n", "best": b"old"})
    second = scene.lead("b")
    write(second, {"best": b"new"})
    second.flush()
    append(first, "log.txt", b"late\n")
    (first.path / "best").unlink()
    first.flush()
    append(second, "log.txt", b"2\n")
    second.flush()
    expected = {"log.txt": b"1\n2\n", "log.earlier-1.txt": b"1\nlate\n", "best": b"new"}
    assert scene.stored() == expected


def test_what_cannot_travel_gets_one_line_each_and_the_rest_goes(scene, capsys, monkeypatch):
    monkeypatch.setattr(returned, "MAX_FILE_BYTES", 10)
    lead = scene.lead("a", {"Log": b"1"})
    write(lead, {"log": b"2", "12:30.png": b"", "\udcff": b"", "a\nb": b"", "huge": b"x" * 11})
    (lead.path / "outside").symlink_to(scene.folder / "model.py")
    (lead.path / "latest").symlink_to("Log")
    os.mkfifo(lead.path / "pipe")
    lead.flush()
    lead.flush()
    lines = capsys.readouterr().out.splitlines()
    reasons = dict(line.removeprefix("run.files/").split(" is not sent back: ") for line in lines)
    expected = {
        "log": "clashes with Log",
        "12:30.png": "Windows",
        "\\udcff": "not UTF-8",
        "a\\nb": "control character",
        "huge": "over the limit",
        "outside": "leads out",
        "pipe": "not an ordinary file",
    }
    assert len(lines) == len(expected)
    assert all(why in reasons[name] for name, why in expected.items()), reasons
    assert scene.stored() == {"Log": b"1", "latest": b"1"}


@contextmanager
def changing_once_read(monkeypatch, change):
    chunks, changes = reading.chunks, [change]

    def interrupted(file, size):
        yield from chunks(file, size)
        while changes:
            changes.pop()()

    with monkeypatch.context() as patch:
        patch.setattr(reading, "chunks", interrupted)
        yield
    assert not changes


def test_a_file_that_is_rewritten_while_it_is_read_waits_but_a_log_goes(scene, monkeypatch):
    lead = scene.lead("a", {"file": b"1"})
    write(lead, {"file": b"half"})
    with changing_once_read(monkeypatch, lambda: append(lead, "file", b" and the rest")):
        lead.send()
        lead._await_sender()
    assert scene.stored() == {"file": b"1"}
    lead.flush()
    append(lead, "file", b", more")
    with changing_once_read(monkeypatch, lambda: append(lead, "file", b", and more")):
        lead.send()
        lead._await_sender()
    assert scene.stored() == {"file": b"half and the rest, more"}


@pytest.mark.parametrize(
    ("name", "size", "pieces", "error"),
    [
        ("../up", 0, [sha256(b"")], LimitError),
        ("huge", returned.MAX_FILE_BYTES + 1, [], LimitError),
        ("longer", 1, [b"12", sha256(b"12")], StateError),
        ("wrong", 1, [b"1", sha256(b"2")], StateError),
        ("cut", 1, [b"1"], StateError),
    ],
)
def test_the_coordinator_checks_again(scene, name, size, pieces, error):
    with pytest.raises(error):
        scene.remote.put_returned(name, size, {"a": 1}, lambda: pieces)
    assert scene.remote.list_returned() == []


def test_a_damaged_file_costs_only_itself(scene, client, capsys):
    scene.lead("a", {"good": b"good", "bad": b"bad bytes"}).step_down()
    flip_a_bit(scene.blob(b"bad bytes"))
    with pytest.warns(RuntimeWarning, match="bad of run .* has a damaged file"):
        assert scene.stored() == {"good": b"good"}
    second = scene.lead("b")
    assert "run.files/bad was not fetched" in capsys.readouterr().out
    write(second, {"bad": b"mended"})
    second.flush()
    assert scene.stored() == {"good": b"good", "bad": b"mended"}


def test_a_coordinator_that_cannot_store_a_file_is_reported_and_tried_again(scene, capsys):
    blocker = scene.cluster.state / "runs" / scene.run.id / "files"
    blocker.touch()
    lead = scene.lead("a", {"log": b"1"})
    assert "log is not sent back: the coordinator cannot use its --state" in capsys.readouterr().out
    assert scene.run.info().state == "paused"
    blocker.unlink()
    lead.flush()
    assert scene.stored() == {"log": b"1"}


def test_the_console_lists_files_as_text_and_serves_them_as_attachments(scene):
    scene.lead("a", {"a&b/page #1.html": b"<script>1</script>"})

    def get(path):
        token = f"Bearer {scene.cluster.token}"
        return request(scene.cluster.console_link(), path, Authorization=token)

    link = f"/runs/{scene.run.id}/file?name=a%26b%2Fpage%20%231.html"
    for page in (f"/runs/{scene.run.id}", f"/runs/{scene.run.id}/files"):
        assert f'href="{link}">a&amp;b/page #1.html<'.encode() in get(page).content
    file = get(link)
    assert file.content == b"<script>1</script>"
    assert file.headers["Content-Type"] == "application/octet-stream"
    assert file.headers["Content-Disposition"].startswith("attachment;")
    assert get(f"/runs/{scene.run.id}/file?name=../bundle.zip").status == 404
    assert request(scene.cluster.console_link(), link).status == 401


SCRIPT = """
import sys, torch, rainband
from torch.utils.data import TensorDataset

model = torch.nn.Linear(1, 1)
optimizer = torch.optim.Adam(model.parameters())
data = TensorDataset(torch.ones(8, 1))
run = rainband.prepare(model, data, keep={"optimizer": optimizer}, batch_size=2, epochs=2)
for step in run.steps():
    for (inputs,) in step:
        step.backward(model(inputs).mean())
    optimizer.step()
    optimizer.zero_grad()
    if run.is_lead:
        with (run.files / sys.argv[1]).open("a") as log:
            print(step.index, file=log)
"""


def test_a_scripts_log_goes_on_in_a_longer_run_and_gives_way_to_another_runs(
    cluster, client, tmp_path
):
    (tmp_path / "fit.py").write_text(SCRIPT)
    out, security = tmp_path / "out", Security(token=cluster.token)

    def train(name, keys=None, **flags):
        spec = rainband.RunSpec(script=tmp_path / "fit.py", args=[name], workers=2, **keys or {})
        return rainband.train(
            spec, out=out, address=cluster.address, security=security, progress=False, **flags
        )

    train("first.txt")
    assert contents(out / "files") == {"first.txt": b"0\n1\n2\n3\n"}
    result = train("first.txt", {"max_steps": 6}, resume=True)
    client.run(result.id).export(tmp_path / "exported")
    expected = {"first.txt": b"0\n1\n2\n3\n4\n5\n"}
    assert contents(out / "files") == contents(tmp_path / "exported" / "files") == expected
    (out / "files" / "notes").write_bytes(b"mine")
    train("second.txt", overwrite=True)
    assert contents(out / "files").keys() == {"second.txt", "notes"}


@pytest.mark.long
def test_files_outlast_a_killed_coordinator_and_a_backup_and_go_with_their_run(tmp_path):
    with ExitStack() as stack:
        rig = stack.enter_context(closing(Rig(tmp_path / "state", (), ())))
        scene = stack.enter_context(closing(Scene(rig.cluster, rig.client, tmp_path)))
        lead = scene.lead("a", {"before": b"1", "lost": b"2"})
        with rig.down("coordinator"):
            (scene.blob(b"2").parent / "receipt.json").write_text("{")
            write(lead, {"during": b"3"})
            start = time.monotonic()
            for _ in range(20):
                lead.send()
            assert time.monotonic() - start < 10
        lead.flush()
        with pytest.warns(RuntimeWarning, match="receipt.json is not what was written"):
            assert scene.stored() == {"before": b"1", "during": b"3"}
        assert len(rig.client.backup(tmp_path / "copy")) == 1
        own = f"runs/{scene.run.id}/files"
        assert contents(tmp_path / "copy" / own) == contents(rig.cluster.state / own)
        scene.run.delete()
        write(lead, {"after": b"4"})
        lead.flush()
        assert not list((rig.cluster.state / "runs").iterdir())
