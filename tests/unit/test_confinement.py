"""What a user's code can and cannot do, in small confined processes that import no torch."""

import os
import subprocess
import sys
import textwrap

import pytest

from rainband.node import landlock

pytestmark = pytest.mark.skipif(not landlock.version(), reason="this kernel has no Landlock")

SCRIPT = """\
import errno, multiprocessing, os, subprocess, sys, tempfile
from pathlib import Path
from rainband.security import Security
from rainband_worker.agent.secrets import confinement_for
from rainband_worker.process.confinement import confine, explain

home, here = Path.home(), Path.cwd()
state, certs = here / "state", home / "certs"
security = Security(None, certs / "node-token", state / "tls/ca.pem", certs / "caller.pem",
                    certs / "caller.key")
confine(confinement_for([state / "scratch/own"], security, [Path("state")]))

def refusal(act, *arguments):
    try:
        act(*arguments)
    except OSError as error:
        assert error.errno in (errno.EACCES, errno.EPERM, errno.EXDEV), error
        return error
    raise AssertionError((act, arguments))
"""
SECRETS = [
    *("dotfiles/config/rainband/token", "dotfiles/config/rainband/login/token", ".ssh/id_rsa"),
    *(".local/state/rainband/box/token", "certs/token", "certs/node-token", "certs/ca.key"),
    *("certs/node.key", "work/state/tls/ca.key", "work/state/scratch/another/model.py"),
    "work/rainband-state/rainband.db",
]
OTHERS = [
    *("work/state/tls/ca.pem", "work/state/scratch/own/model.py", "work/data/set.csv"),
    *("work/notes.txt", "certs/caller.pem", "certs/caller.key", "sets/a.csv", ".cache/old"),
    *(".bashrc", ".local/bin/tool"),
]


@pytest.fixture
def home(tmp_path):
    home = tmp_path / "home"
    for name in (*SECRETS, *OTHERS):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(name)
    (home / ".config").symlink_to("dotfiles/config")
    (home / "work/shortcut").symlink_to("state")
    return home


@pytest.fixture
def run(home):
    def run(code):
        variables = {k: v for k, v in os.environ.items() if not k.startswith("XDG_")}
        variables["HOME"] = str(home)
        command = [sys.executable, "-c", SCRIPT + textwrap.dedent(code)]
        done = subprocess.run(command, cwd=home / "work", env=variables, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()

    return run


def test_no_secret_can_be_read_replaced_or_moved_into_the_open(run, home):
    run(f"""
        (mine := here / "data/mine").write_text("a token that I know")
        for path in (home / name for name in {SECRETS}):
            assert "cannot read the cluster's" in explain(refusal(path.read_text))
            refusal(Path(f"/proc/self/root{{path}}").read_text)
            refusal(Path(f"/proc/{{os.getppid()}}/root{{path}}").read_text)
            refusal(path.write_text, "")
            refusal(path.unlink)
            refusal(os.link, path, here / "data/link")
            refusal(os.replace, mine, path)
            refusal(path.with_name("new").symlink_to, mine)
            for folder in (each for each in path.parents if each.is_relative_to(home)):
                refusal(folder.rename, folder.with_name("moved"))
        refusal((home / ".config").unlink)
        refusal((here / "shortcut/tls/ca.key").read_text)
        assert subprocess.run(["cat", state / "tls/ca.key"]).returncode == 1
    """)
    assert [(home / name).read_text() for name in SECRETS] == SECRETS


def test_other_processes_and_the_installation_are_out_of_reach(run):
    run("""
        for name in ("environ", "mem", "fd/0"):
            refusal(open, f"/proc/{os.getppid()}/{name}", "rb")
        import rainband
        from rainband.node import landlock
        for path in (rainband.__file__, state / "tls/ca.pem", home / ".bashrc"):
            refusal(open, path, "r+")
        for name in (".profile", ".local/bin/ls", ".config/systemd"):
            refusal((home / name).touch)
        refusal(lambda: tempfile.NamedTemporaryFile(dir=sys.prefix))
        if landlock.version() >= 6:
            refusal(os.kill, os.getppid(), 0)
    """)


def test_data_is_read_and_written_as_before(run, home):
    run(f"""
        assert [(home / name).read_text() for name in {OTHERS}] == {OTHERS}
        assert Path("../sets/a.csv").read_text() == Path("~/sets/a.csv").expanduser().read_text()
        for name in ("notes.txt", "data/new", "~/.cache/new", state / "scratch/own/new"):
            Path(name).expanduser().write_text("written")
        for folder in (None, "/dev/shm"):
            tempfile.NamedTemporaryFile(dir=folder).close()
        subprocess.run("rm $(mktemp)", shell=True, stdout=open(os.devnull, "w"), check=True)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply(Path("/proc/self/environ").read_bytes)
    """)
    for name in ("work/notes.txt", "work/data/new", ".cache/new"):
        assert (home / name).read_text() == "written"


def test_new_files_in_the_home_and_the_working_folder_are_kept_for_later_trainers(run, home):
    run("""
        for folder in (Path("downloads"), Path.home() / ".triton"):
            folder.mkdir()
            (folder / "a").write_text("first")
        assert "Use a folder in it" in explain(refusal((here / "by-full-path").mkdir))
    """)
    (home / "work/notes.txt").unlink()
    run("""
        assert Path("downloads/a").read_text() == (Path.home() / ".triton/a").read_text() == "first"
        Path("notes.txt").write_text("the real one has gone")
    """)
    (home / "work/downloads").mkdir()
    (home / "work/downloads/a").write_text("real")
    run("""
        assert Path("downloads/a").read_text() == "real"
        assert [path.read_text() for path in Path().glob("downloads.*/a")] == ["first"]
    """)
