"""The commands and the SDK where there is no Linux, against a scripted coordinator."""

import os
import subprocess
import sys
from pathlib import PurePosixPath

from rainband import RunSpec
from rainband.cli.train import resume_command
from rainband.v1 import control_pb2 as pb
from tests.support.pages import ROOT
from tests.unit.test_client import coordinator, state  # noqa: F401


def on_windows(*lines):
    command = [sys.executable, "-P", ROOT / "tests/support/as_on_windows.py", *lines]
    done = subprocess.run(command, capture_output=True, encoding="cp1252", timeout=90)
    assert done.returncode == 0, done.stderr
    return done


def test_the_commands_use_a_cluster(coordinator, tmp_path):  # noqa: F811
    coordinator.run = state("COMPLETED", spec_json=RunSpec(model="model.py").to_json())
    coordinator.run.name = "\N{SNOWMAN}"
    coordinator.scripts = [[pb.Event(kind=pb.EVENT_KIND_OUTPUT, text="hi"), coordinator.run]]
    lines = ["train model.py --out a", "submit model.py", "show abc", "export abc --out b", "certs"]
    done = on_windows(*(f"rainband {line}" for line in lines))
    assert done.stderr.count("exit 0\n") == len(lines), done.stderr
    assert r"\u2603 completed" in done.stdout
    for folder in "ab":
        assert (tmp_path / folder / "model.safetensors").read_bytes() == b"weights"


def test_what_needs_linux_says_so_in_one_line_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "model.py").write_text("def build_model(): ...\ndef train_data(): ...\n")
    (tmp_path / "sweep.yaml").write_text("{model: model.py, sweep: {space: {seed: [1]}}}")
    lines = ["rainband train model.py --out a", "rainband sweep sweep.yaml --out b", "rainband up"]
    lines += ["rainband-coordinator", "rainband-ps", "rainband-worker"]
    said = on_windows(*lines).stderr.splitlines()
    assert said[1::2] == ["exit 2"] * len(lines)
    assert all("needs Linux" in line for line in said[::2])
    assert {path.name for path in tmp_path.iterdir()} == {"model.py", "sweep.yaml"}


def test_a_worker_finds_the_files_name_in_a_path_from_windows(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "sep", "\\")
        sent = RunSpec(model=r"C:\Users\me\model.py").to_json()
    assert PurePosixPath(RunSpec.from_json(sent).model).name == "model.py"


def test_the_command_that_resumes_is_quoted_for_windows(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        command = resume_command(["train", r"my work\model.py", "--out", r"runs\a"], None)
    assert command == r'rainband train "my work\model.py" --out runs\a --resume'
