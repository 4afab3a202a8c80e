"""Records a release in `releases/COMMIT/`, which the tests beside this file then hold all code to.

    python -m tests.compat.record COMMIT

It takes that commit's code out of git, and lets it write everything; it needs `buf` too. Run it
once for each release, and commit the new folder: the tests find it by themselves. Never record an
old release again to make a test pass. `releases/43e789b` is the first release's.
"""

import datetime
import io
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import zipfile
from contextlib import chdir, closing
from pathlib import Path
from unittest import mock

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

import rainband
from tests.compat import outputs, surface
from tests.compat.recorded import ANY_HOST, FOLDER, RECORDED_IN
from tests.compat.reopened import Reopened
from tests.support.commands import run_train, train_command
from tests.support.homes import Command
from tests.support.pages import ROOT
from tests.support.waiting import wait_for

MODELS = Path(__file__).with_name("models")
EPOCH_STEPS = 8
SHAPE = {"workers": 2, "batch_size": 4, "epochs": 2, "eval": {"interval": 2}}
DILOCO = {"type": "diloco", "sync_freq": 4, "delay": 1, "mix": 0.5, "outer_momentum": 0.5}
PAUSED = {
    "synchronous": {"deterministic": True, "shards": 2, "params": {"sparse": True}},
    "downpour": {
        "mode": {"type": "downpour", "damping": "none"},
        "shards": 2,
        "params": {"sparse": True, "adam": True},
    },
    "elastic": {"mode": {"type": "elastic", "alpha": 0.25, "sync_freq": 2, "overlap": False}},
    "averaging": {
        "mode": {"type": "averaging", "sync_freq": 2, "outer_momentum": 0.5},
        "shards": 2,
        "params": {"adam": True},
    },
    "early-stopping": {"early_stopping": {"metric": "error", "patience": 100}},
    "diloco": {"mode": DILOCO | {"fragments": 1}, "shards": 2},
    "diloco-fragments": {"mode": DILOCO | {"fragments": 2}, "shards": 2},
}
SOLVED = SHAPE | {"deterministic": True, "solver": {"type": "sgd", "lr": 0.25, "momentum": 0.5}}
FAILING = {"batch_size": 4, "checkpoint": {"interval": 1}}


def main(commit):
    """Starts this script again, with the release's code ahead of the checkout's."""
    target = FOLDER / commit
    if target.exists():
        sys.exit(f"{target} is recorded already")
    with tempfile.TemporaryDirectory() as temporary:
        code, draft = Path(temporary, "code"), Path(temporary, "draft")
        draft.mkdir()
        archive = subprocess.check_output(["git", "archive", "--format=zip", commit], cwd=ROOT)
        zipfile.ZipFile(io.BytesIO(archive)).extractall(code)
        build = ["buf", "build", "--exclude-source-info", "-o", draft / "protos.binpb"]
        subprocess.run(build, cwd=code, check=True)
        variables = {k: v for k, v in os.environ.items() if not k.startswith("RAINBAND_")}
        folders = [code / "src", *code.glob("services/*"), ROOT]
        variables |= {"PYTHONPATH": os.pathsep.join(map(str, folders)), "CUDA_VISIBLE_DEVICES": ""}
        RECORDED_IN.mkdir()
        try:
            again = [sys.executable, "-m", __spec__.name, code, draft]
            subprocess.run(again, cwd=RECORDED_IN, env=variables, check=True)
        finally:
            shutil.rmtree(RECORDED_IN)
        shutil.copytree(draft, target)


def record(code, target):
    assert Path(rainband.__file__).is_relative_to(code), "this is not the release's code"
    private = [str(path) for path in (code, ROOT, Path.home(), sys.prefix)]
    write_lines(target / "surface.txt", surface.describe())

    kept = RECORDED_IN / "kept"
    private.append(fill_state(kept / "state"))
    work = shutil.copytree(kept, RECORDED_IN / "work")
    with Reopened(work) as cluster:
        cluster.report(kept / "reported")
        cluster.start_nodes()
        write_lines(target / "outputs.txt", outputs.describe(cluster, kept / "reported"))
        trials = cluster.finish_sweep("search").trials
        for name in [*PAUSED, "script", *(trial.run_name for trial in trials)]:
            cluster.finish(name).export(kept / "finished" / name)
    pack(kept, target / "state.zip", private)

    kept = RECORDED_IN / "interrupted"
    interrupt(kept / "project")
    with chdir(shutil.copytree(kept / "project", RECORDED_IN / "resumed")):
        assert run_train("spec.json", "--out", "out", "--resume").returncode == 0
        shutil.copytree("out", kept / "finished")
    pack(kept, target / "interrupted.zip", private)


def fill_state(state):
    """Gives the token that the cluster had."""
    models = shutil.copytree(MODELS, RECORDED_IN / "models")
    exact, counting = models / "exact.py", models / "counting.py"
    os.environ["SECONDS_PER_BATCH"] = "0.3"
    make_lasting_authority(state / "tls")
    with (
        rainband.LocalCluster(2, 2, state, listen="127.0.0.1:0") as cluster,
        cluster.client() as client,
    ):
        admit_team(client, state.parent)
        with (
            mock.patch.dict(os.environ, XDG_CONFIG_HOME=str(state.parent / "homes/ada")),
            rainband.Client() as ada,
        ):
            keys = SHAPE | {"name": "script", "deterministic": True, "shards": 2}
            pause_in_the_middle(ada.submit(rainband.RunSpec(script=models / "script.py", **keys)))
        client.submit(exact, name="failed", params={"fail_at": 3}, **FAILING).wait()
        first = client.submit(exact, name="first", **SOLVED)
        first.wait()
        weights = first.export(RECORDED_IN / "first")
        client.add_model("exact", exact, description="Größe: 600", weights=weights, **SOLVED)
        client.submit("exact", name="completed", collect_stats=True).wait()
        for name, keys in PAUSED.items():
            pause_in_the_middle(client.submit(counting, name=name, **SHAPE | keys))

        # It is left with a trial in each stage: completed, paused, queued, and not yet a run.
        space = {"solver.lr": [0.5, 0.25, 0.125, 0.0625]}
        keys = {"execution": "sequential", "goal": "error", "space": space}
        client.sweep(SOLVED | {"name": "search", "model": str(exact), "sweep": keys})
        wait_for(lambda: client.runs(1)[0].name == "search-2")
        wait_for(lambda: client.run("search-2").last_seen.steps >= 3)
        for node in client.nodes():
            if node.role == "worker":
                client.drain(node.id, wait=False)
        pause_in_the_middle(client.run("search-2"))
        wait_for(lambda: client.runs(1)[0].name == "search-3")
    del os.environ["SECONDS_PER_BATCH"]
    tidy(state)
    for path in state.glob("tls/head.*"):  # they name this host's addresses, and are made anew
        path.unlink()
    return cluster.token


def make_lasting_authority(folder):
    """The release's own CA, signed again with dates that suit any clock."""
    assert Command(RECORDED_IN / "admin", "certs", "--out", folder).process.wait() == 0
    for name in ("node.pem", "node.key", "token"):
        (folder / name).unlink()
    made = x509.load_pem_x509_certificate((folder / "ca.pem").read_bytes())
    key = serialization.load_pem_private_key((folder / "ca.key").read_bytes(), None)
    dates = [datetime.datetime(year, 1, 1, tzinfo=datetime.UTC) for year in (2000, 2200)]
    builder = x509.CertificateBuilder(made.issuer, made.subject, key.public_key())
    builder = builder.serial_number(made.serial_number)
    builder = builder.not_valid_before(dates[0]).not_valid_after(dates[1])
    for extension in made.extensions:
        builder = builder.add_extension(extension.value, extension.critical)
    lasting = builder.sign(key, hashes.SHA256())
    (folder / "ca.pem").write_bytes(lasting.public_bytes(serialization.Encoding.PEM))


def admit_team(client, kept):
    """Ada logs in, and a machine joins and leaves. Two more invitations stay open."""
    homes, invitations = kept / "homes", kept / "invitations"
    homes.mkdir()
    invitations.mkdir()
    assert Command(homes / "ada", "login", client.invite("ada")).process.wait() == 0
    (invitations / "used").write_text(used := client.invite(uses=1))
    box = Command(homes / "box", "join", used, "--name=box", "--port=0")
    box.line("has joined")
    assert box.end(signal.SIGTERM) == 0
    (invitations / "machine").write_text(client.invite())
    (invitations / "person").write_text(client.invite("bo"))
    for log in list(homes.rglob("*.log")):
        log.unlink()
    [state] = (homes / "box/rainband").iterdir()
    state.rename(state.with_name(f"{ANY_HOST}-{state.name.rpartition('-')[2]}"))


def pause_in_the_middle(run):
    wait_for(lambda: run.info().steps >= 3)
    run.pause()
    result = run.wait(timeout=60)
    # In mid-epoch, so that the rest depends on the order of the samples being what it was.
    assert result.state == "paused", result
    assert result.steps % EPOCH_STEPS, result


def interrupt(project):
    shutil.copytree(MODELS, project)
    keys = SHAPE | {"model": "counting.py", "deterministic": True}
    (project / "spec.json").write_text(json.dumps(keys))
    command = train_command("spec.json", "--out", "out")
    slowly = os.environ | {"SECONDS_PER_BATCH": "0.5"}
    with subprocess.Popen(command, cwd=project, env=slowly, stderr=subprocess.PIPE) as process:
        next(line for line in process.stderr if b"evaluated at step" in line)
        process.send_signal(signal.SIGINT)
        process.communicate()
    assert process.returncode == 130
    assert json.loads((project / "out/summary.json").read_text())["steps"] % EPOCH_STEPS
    tidy(project / "out/.rainband/cluster")


def tidy(state):
    """Drops the services' logs, and folds SQLite's large write-ahead log into its file."""
    shutil.rmtree(state / "logs")
    with closing(sqlite3.connect(state / "rainband.db")) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def pack(folder, archive, private):
    """As a zip, so that neither git nor a formatter nor a stray coordinator can touch a file."""
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as packed:
        for path in sorted(folder.rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                content = path.read_bytes()
                assert not any(text.encode() in content for text in private), path
                name = path.relative_to(folder).as_posix()
                packed.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


if __name__ == "__main__":
    match sys.argv[1:]:
        case [commit]:
            main(commit)
        case [code, target]:
            record(Path(code), Path(target))
        case _:
            sys.exit(__doc__)
