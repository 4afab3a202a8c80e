"""A trainer's signals and its exit, in small processes that import no torch."""

import gzip
import subprocess
import sys
import textwrap
import zipfile

import pytest

SCRIPT = """\
import atexit, gc, gzip, io, logging, logging.handlers, multiprocessing, os, signal
import subprocess, sys, tempfile, threading, time, zipfile
from pathlib import Path
from rainband_worker.process import ending
from rainband.node.signals import handle
gc.freeze()
{}
ending.wind_down()
os._exit(0)
"""


@pytest.fixture
def run(tmp_path):
    def run(code):
        command = [sys.executable, "-u", "-c", SCRIPT.format(textwrap.dedent(code))]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return done

    return run


def test_a_child_dies_of_a_signal_that_its_parent_handles_however_soon_it_comes(run):
    done = run("""
        handle(signal.SIGTERM, lambda: print("handled"))
        handle(signal.SIGINT, lambda: None)
        for _ in range(20):
            child = multiprocessing.get_context("fork").Process(target=signal.pause)
            child.start(), child.terminate(), child.join()
            assert child.exitcode == -signal.SIGTERM
        for number in (signal.SIGINT, signal.SIGTERM):
            program = subprocess.Popen(["sleep", "60"], preexec_fn=int)
            program.send_signal(number)
            assert program.wait() == -number
        signal.raise_signal(signal.SIGTERM)
    """)
    assert (done.stdout, done.stderr) == ("handled\n", "")


def test_a_child_inherits_a_handler_of_the_users_own(run):
    run("""
        handle(signal.SIGTERM, lambda: None)
        signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
        if not (child := os.fork()):
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    """)


def test_all_that_was_written_is_there_and_all_that_was_temporary_is_gone(run, tmp_path):
    done = run("""
        class Report:
            def __init__(self):
                self.file, self.cycle = open("report", "w"), self
            def __del__(self):
                self.file.write("last words")
        class Rows(list):
            file = open("rows", "w")
            def flush(self): pass
            def close(self): self.file.writelines(self)
        rows = Rows(["a row"])
        report, order = Report(), open("order", "w")
        thread = lambda: (threading.main_thread().join(), order.write("thread "))
        threading.Thread(target=thread).start()
        atexit.register(order.write, "atexit")
        text = gzip.open("text.gz", "wt")
        buffered = io.BufferedWriter(gzip.open("buffered.gz", "wb"))
        text.write("text"), buffered.write(b"buffered")
        archive = zipfile.ZipFile("archive.zip", "w")
        archive.writestr("member", "zipped")
        held = logging.handlers.MemoryHandler(100, target=logging.FileHandler("log"))
        logging.getLogger().addHandler(held), logging.warning("logged")
        temporary = tempfile.TemporaryDirectory(dir="."), tempfile.NamedTemporaryFile(dir=".")
        reader = open(os.pipe()[0], "rb")
        threading.Thread(target=reader.read, daemon=True).start()
    """)
    assert done.stderr == ""
    texts = {"report": "last words", "order": "thread atexit", "log": "logged\n", "rows": "a row"}
    assert {name: (tmp_path / name).read_text() for name in texts} == texts
    for name in ("text", "buffered"):
        assert gzip.decompress((tmp_path / f"{name}.gz").read_bytes()) == name.encode()
    assert zipfile.Path(tmp_path / "archive.zip", "member").read_text() == "zipped"
    assert len(list(tmp_path.iterdir())) == 7


def test_what_hangs_or_raises_is_named_and_holds_up_nothing_else(run, tmp_path):
    done = run("""
        ending.THREAD_SECONDS = ending.ATEXIT_SECONDS = 0.1
        file, full = open("file", "w"), open("/dev/full", "w")
        full.write("lost")
        threading.Thread(target=threading.Event().wait).start()
        atexit.register(file.write, "written")
        atexit.register(time.sleep, 1000)
        atexit.register(divmod, 1, 0)
    """)
    assert (tmp_path / "file").read_text() == "written"
    for words in ("0.1 s for its threads", "0.1 s for its atexit", "ZeroDivision", "/dev/full"):
        assert words in done.stderr


def test_a_child_leaves_its_parents_temporary_files(run):
    run("""
        folder = tempfile.TemporaryDirectory(dir=".")
        ending.disown_finalizers()
        if not (child := os.fork()):
            ending.wind_down()
            os._exit(0)
        os.waitpid(child, 0)
        assert os.path.exists(folder.name)
    """)
