"""A project that needs a package, a secret and a bucket, on a cluster that loses its head."""

import os
import shutil
import signal
from contextlib import ExitStack

import torch
import torch.nn.functional as F

import rainband
from tests.support.homes import Command
from tests.support.shards import inputs_of
from tests.support.waiting import wait_for
from tests.support.wheels import only_from, write_wheel

SIZES, STEPS = [24] * 4, 12
TOKEN = "kept in a safe"
MODEL = """
import os, pathlib, time
import torch, rainband
from half import half

def build_model():
    model = torch.nn.Linear(3, 2)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    return model

def train_data(params):
    return rainband.data.Files(params["data"], ["x.npy", "y.cls"])

def compute_loss(model, batch, params):
    while batch[1][0] // 8 >= int(pathlib.Path(params["gate"]).read_text()):
        time.sleep(0.02)
    return half(torch.nn.functional.cross_entropy(model(batch[0]), batch[1] % 2))
"""


def plain_weights():
    model = torch.nn.Linear(3, 2)
    model.load_state_dict({"weight": torch.zeros(2, 3), "bias": torch.zeros(2)})
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    for ids in torch.arange(sum(SIZES)).split(8):
        optimizer.zero_grad()
        (F.cross_entropy(model(inputs_of(ids)), ids % 2) / 2).backward()
        optimizer.step()
    return model.state_dict()


def lose_the_head(folder, monkeypatch, data, mirror, variables, secrets, read_mirror):
    """The heads have the `variables` and the `secrets`, and the machine that joins has neither."""
    (project := folder / "project").mkdir()
    (project / "model.py").write_text(MODEL)
    (project / "requirements.txt").write_text("half\ntorch==1.0\n")
    write_wheel(folder / "wheels", "half", code="def half(x): return x / 2")

    def move_gate(step):
        (folder / "gate.new").write_text(str(step))
        (folder / "gate.new").replace(folder / "gate")

    with ExitStack() as stack:

        def start(home, *words, **own):
            command = Command(folder / home, *words, **own)
            stack.callback(command.end, signal.SIGKILL)
            return command

        def up(home, *flags, token=TOKEN):
            own = variables | secrets | {"RAINBAND_TOKEN": token}
            return start(home, "up", "--listen=127.0.0.1:0", "--workers=0", *flags, **own)

        def connect(home, head):
            address = head.line("is up at").split()[-1]
            ca = folder / home / "rainband-state/tls/ca.pem"
            return stack.enter_context(rainband.Client(address, token=TOKEN, tls_ca=ca))

        def advance(step):
            move_gate(step)
            wait_for(lambda: (info := run.info()).steps == step or info.failure, timeout=120)
            assert not run.last_seen.failure

        head = up("head", "--mirror", mirror)
        join = [*head.line("rainband join").split()[1:], "--name=box", "--workers=2", "--no-server"]
        assert "--restore needs that token" in head.line("keep a copy")
        box, client = start("box", *join), connect("head", head)
        move_gate(0)
        with monkeypatch.context() as patch:
            for name, value in secrets.items():
                patch.setenv(name, value)
            run = client.submit(
                project / "model.py",
                project=project,
                params={"data": data, "gate": str(folder / "gate")},
                env=variables | only_from(folder / "wheels"),
                secrets=list(secrets),
                solver={"type": "adam", "lr": 0.1},
                mode={"optimizer_on": "workers"},
                workers=2,
                min_workers=2,
                batch_size=4,
                shuffle=False,
                **{"checkpoint.interval": 4},
            )
        advance(7)
        wait_for(lambda: run.checkpoints() and not client.mirror().is_behind)
        assert "still answers" in up("hasty", "--restore", mirror).line("rainband:")
        key = (folder / "head/rainband-state/tls/ca.key").read_bytes().splitlines()[1]
        assert not any(each in read_mirror() for each in (key, *map(str.encode, secrets.values())))

        head.end(signal.SIGKILL)
        shutil.rmtree(folder / "head")
        assert "another token" in up("other", "--restore", mirror, token="x").line("rainband:")
        head = up("successor", "--restore", mirror)
        client = connect("successor", head)
        run = client.run(run.id)
        advance(9)
        notices = [event.text for event in run.logs()]
        assert any("'s state at step 7" in text for text in notices), notices
        assert run.info().missing_secrets == tuple(secrets)

        # A machine that starts again finds the new head too, and needs the secrets.
        box.end(signal.SIGKILL)
        start("box", *join).line("has joined")
        move_gate(STEPS)
        wait_for(lambda: "waiting for the secret" in run.info().reason)
        flags = [word for name in secrets for word in ("--secret", name)]
        supplying = start("successor", "resume", run.id, *flags, RAINBAND_TOKEN=TOKEN, **secrets)
        assert supplying.process.wait(60) == os.EX_OK
        assert run.wait(120).state == "completed"
        torch.testing.assert_close(run.state_dict(), plain_weights(), rtol=0, atol=1e-5)
        assert not wait_for(lambda: (now := client.mirror()).is_behind is False and now).fault
