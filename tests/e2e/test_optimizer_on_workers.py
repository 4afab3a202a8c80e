"""With the optimizer on the workers, the built-in loop trains what it does with it on the servers.

Those runs are compared with plain PyTorch elsewhere. What only workers can do is compared here.
"""

import runpy

import pytest
import torch
import torch.nn.functional as F

import rainband
from tests.support.commands import AS_IF_IN_COMPANY, write_model
from tests.support.transport import TRANSPORT

SPEC = {"batch_size": 4, "epochs": 3, "workers": 3, "shards": 2, "shuffle": False}
WIDE = """
def build_model():
    return nn.Sequential(nn.Linear(4, 2000), nn.Tanh(), nn.Linear(2000, 2))
"""


@pytest.fixture
def finish(client, tmp_path):
    def finish(code, side="auto", state="completed", **keys):
        keys = SPEC | {"transport": TRANSPORT, "min_workers": 3} | keys
        spec = rainband.RunSpec(model=write_model(tmp_path, code), **keys)
        run = client.submit(spec.replace({"mode.optimizer_on": side} if side != "auto" else {}))
        result = run.wait(timeout=60)
        assert result.state == state, result.failure
        return run

    return finish


def curves(run):
    kept = ("loss", "lr", "samples", "accuracy")
    return {(p.kind, p.step, k): v for p in run.metrics() for k, v in p.values.items() if k in kept}


SGD = {"type": "sgd", "lr": 0.1, "momentum": 0.9}
ALIKE = {
    "adamw, clipped and scheduled": (
        WIDE,
        {"solver": {"type": "adamw", "eps": 1e-4, "clip_norm": 1, "lr_policy": "cosine"}},
    ),
    "evaluations": ("", {"solver": SGD, "eval": {"interval": 4, "batches": 5}}),
    "several batches to a push": ("", {"solver": SGD, "workers": 7}),
    "over grpc": (WIDE, {"solver": SGD | {"lr": 0.001}, "workers": 5, "transport": "grpc"}),
    "deterministic": ("", {"solver": SGD, "workers": 5, "deterministic": True}),
    "batch norm": (
        "def build_model(): return nn.Sequential(nn.Linear(4, 2, bias=False), nn.BatchNorm1d(2))",
        {"solver": SGD, "workers": 7},
    ),
    "unequal weights, and branches that some batches miss": (
        """
def build_model():
    return nn.ModuleList([nn.Linear(4, 2), nn.Linear(4, 2), nn.Linear(4, 2)])
def compute_loss(model, batch):
    branch = model[int(batch[0][0, 0] > 1)]
    return nn.functional.cross_entropy(branch(batch[0]), batch[1]), batch[1].sum()
""",
        {"solver": SGD | {"weight_decay": 0.1}, "workers": 7},
    ),
    "a step that is not finite": (
        """
def compute_loss(model, batch):
    spoiled = model.training and batch[0][0, 0] == train_data()[20][0][0]
    return nn.functional.cross_entropy(model(batch[0]), batch[1]) * (torch.nan if spoiled else 1)
""",
        {"solver": SGD | {"lr_policy": "cosine"}},
    ),
    "a scheduler": (
        """
def build_scheduler(optimizer, total_steps):
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=total_steps + 1)
""",
        {"solver": SGD | {"warmup_steps": 3}},
    ),
    "a sparse table": (
        """
class Ids(nn.Module):
    def forward(self, inputs):
        return (inputs[:, 0] * 3).abs().long()
def build_model():
    return nn.Sequential(Ids(), nn.Embedding(20, 2, sparse=True))
""",
        {"solver": {"type": "adam", "lr": 0.05, "eps": 1e-4}},
    ),
}


@pytest.mark.parametrize(("code", "keys"), ALIKE.values(), ids=ALIKE)
def test_both_sides_give_the_same_model_and_curves(finish, code, keys):
    ours, theirs = finish(code, "workers", **keys), finish(code, "servers", **keys)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-5)
    assert curves(ours) == pytest.approx(curves(theirs), abs=1e-4)
    assert ours.info().skipped == theirs.info().skipped


def test_early_stopping_returns_to_the_best_weights(finish):
    code = """
def compute_metrics(model, batch):
    return {"off": (model.weight.norm() - 1.2).abs()}
"""
    stopping = {"metric": "off", "direction": "min", "patience": 2}
    run = finish(code, "workers", solver=SGD, eval={"interval": 2}, early_stopping=stopping)
    info = run.info()
    assert 0 < info.best_step == info.steps - 4 < info.total_steps - 4
    curve = {point.step: point.values["off"] for point in run.metrics() if point.kind == "eval"}
    assert curve[info.steps] > curve[info.best_step] == info.eval["off"]
    best = finish(code, "workers", solver=SGD, max_steps=info.best_step)
    torch.testing.assert_close(run.state_dict(), best.state_dict())
    assert info.eval == pytest.approx(best.info().eval, abs=1e-5)


def test_half_precision_weights_have_float32_masters(finish):
    """Each step is too small to change a bfloat16 weight by itself."""
    code = """
def build_model():
    return nn.ParameterDict({"w": nn.Parameter(torch.ones(3, dtype=torch.bfloat16))})
def compute_loss(model, batch):
    return model["w"].float().sum()
"""
    run = finish(code, "workers", solver={"type": "sgd", "lr": 2**-10}, epochs=None, max_steps=16)
    assert run.state_dict()["w"].tolist() == [1 - 2**-6] * 3


@pytest.mark.parametrize(
    ("compression", "most_bytes"), [("bf16", 0.55), ("int8", 0.3), ("int4", 0.14), ("topk", 0.08)]
)
def test_a_codec_shrinks_both_directions_and_loses_nothing(finish, compression, most_bytes):
    """The gradient is constant, so what error feedback holds back is a few steps' worth at most."""
    code = """
def build_model():
    return nn.ParameterDict({"w": nn.Parameter(torch.zeros(20_000))})
def compute_loss(model, batch):
    return (model["w"] * torch.linspace(1, 2, 20_000)).sum()
"""
    keys = {"solver": {"type": "sgd", "lr": 1}, "epochs": None, "max_steps": 100, "workers": 1}
    keys |= {"topk_fraction": 0.15} if compression == "topk" else {}
    run = finish(
        code + AS_IF_IN_COMPANY,
        "workers",
        compression=compression,
        collect_stats=True,
        min_workers=1,
        **keys,
    )
    error = (run.state_dict()["w"] + 100 * torch.linspace(1, 2, 20_000)).abs().max()
    assert error < {"topk": 30, "int4": 0.3}.get(compression, 0.03)
    servers = run.info().stats.servers
    whole = 20_480 * 4
    assert 0 < sum(s.bytes_in for s in servers) < most_bytes * 100 * whole
    assert 0 < sum(s.bytes_out for s in servers) - whole < most_bytes * 100 * whole  # a first pull


NEEDS = {
    "has an optimizer of its own": """
def build_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)
""",
    "has hooks on its optimizer": """
def build_optimizer(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    def decay(optimizer, *_):
        optimizer.param_groups[0]["lr"] *= 0.9
    optimizer.register_step_post_hook(decay)
    return optimizer
""",
    "has the optimizer Adafactor": """
def build_optimizer(model):
    return torch.optim.Adafactor(model.parameters(), lr=0.1)
""",
    "has a hook with after_step": """
import rainband
class Clamp(rainband.Hook):
    def after_step(self, model):
        model.weight.data = model.weight.data.clamp(-0.4, 0.4)
def build_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)
def build_hooks():
    return [Clamp()]
""",
    "has a scheduler that follows the evaluations": """
def build_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)
def build_scheduler(optimizer):
    return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.2)
""",
}


@pytest.mark.parametrize("reason", NEEDS)
def test_auto_takes_the_workers_for_the_users_own_code(finish, tmp_path, reason):
    run = finish(NEEDS[reason], eval={"interval": 4, "batches": 16})
    assert next(run.logs()).text.endswith(f"on the workers because the model file {reason}")

    file = runpy.run_path(str(tmp_path / "model.py"))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model, (inputs, labels) = file["build_model"](), file["train_data"]().tensors
    optimizer = file["build_optimizer"](model)
    plateau = file.get("build_scheduler", lambda _: None)(optimizer)
    for step, rows in enumerate(torch.arange(64).split(12) * 3, start=1):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs[rows]), labels[rows]).backward()
        optimizer.step()
        for hook in file.get("build_hooks", list)():
            hook.after_step(model)
        if plateau and step % 4 == 0:
            plateau.step(F.cross_entropy(model(inputs), labels).item())
    assert not plateau or optimizer.param_groups[0]["lr"] < 0.1
    torch.testing.assert_close(run.state_dict(), model.state_dict(), rtol=0, atol=1e-5)


def test_a_table_that_works_out_its_own_ids_is_refused_where_rows_travel(finish):
    code = """
        class Buckets(nn.Embedding):
            def forward(self, inputs):
                return super().forward((inputs[:, 0] * 3).abs().long())
        def build_model():
            return Buckets(20, 2, sparse=True)
    """
    failure = finish(code, "servers", state="failed").info().failure
    assert "rows of weight other than those that its module was called with" in failure.message
    finish(code, "workers")


def test_auto_takes_the_servers_on_one_host_without_a_gpu(finish):
    run = finish("", max_steps=1)
    assert run.info().spec["mode"]["optimizer_on"] == "servers"
    assert "on the servers because they share a host" in next(run.logs()).text


def test_auto_takes_the_servers_for_a_scheduler_that_has_no_state(finish):
    code = """
class Halving:
    def __init__(self, optimizer): self.group = optimizer.param_groups[0]
    def step(self): self.group["lr"] /= 2
build_scheduler = Halving
"""
    run = finish(NEEDS["has an optimizer of its own"] + code, max_steps=3)
    assert run.info().spec["mode"]["optimizer_on"] == "servers"
    rates = [point.values["lr"] for point in run.metrics() if point.kind == "train"]
    assert rates == pytest.approx([0.1, 0.05, 0.025])


def test_after_step_is_refused_where_the_servers_step(finish):
    run = finish(NEEDS["has a hook with after_step"], "servers", state="failed")
    assert "a hook has after_step, but the servers take" in run.info().failure.message


def test_after_step_follows_each_batch_of_a_replica(finish):
    keys = {"mode": "averaging", "epochs": 9}
    code = NEEDS["has a hook with after_step"].replace(
        "data = model.weight.data.clamp", "data.clamp_"
    )
    weights = finish(code, **keys).state_dict()["weight"]
    assert weights.abs().max() == pytest.approx(0.4)


def knocking(when):
    return f"""
import os, rainband
def is_first_to(path):
    try:
        os.mkdir(path)
    except FileExistsError:
        return False
    return True
class Knock(rainband.Hook):
    def after_step(self, model):
        step = self.run.step_index
        if {when}:
            model.bias.data += 1  # which no gradient undoes, as the softmax does not see it
def build_hooks():
    return [Knock()]
"""


KNOCKED = {"solver": SGD, "epochs": None, "max_steps": 60}


@pytest.mark.parametrize("step", [20, 59])
def test_a_worker_whose_weights_change_is_outvoted_and_named(finish, tmp_path, step):
    run = finish(knocking(f"step == {step} and is_first_to({str(tmp_path / 'a')!r})"), **KNOCKED)
    [notice] = [event.text for event in run.logs() if "differ" in event.text]
    assert f"after step {step + 1}, first in bias" in notice
    wanted = finish(knocking("False"), **KNOCKED).state_dict()
    torch.testing.assert_close(run.state_dict(), wanted, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("workers", "why"), [(2, "with no majority"), (3, "keeps happening")])
def test_code_that_changes_only_the_leads_weights_fails_the_run(finish, workers, why):
    keys = KNOCKED | {"workers": workers, "min_workers": workers, "max_steps": 5000}
    run = finish(knocking("self.run.is_lead and step % 20 == 19"), state="failed", **keys)
    assert f"first in bias, {'and that ' * (workers > 2)}{why}" in run.info().failure.message
