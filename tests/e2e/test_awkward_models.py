"""The models and batches on which other parameter servers have gone wrong, in every mode."""

import runpy

import pytest
import safetensors.torch
import torch
from torch import nn, optim

import rainband
from tests.support.commands import write_model
from tests.support.waiting import wait_for

ONE_EXCHANGE = {"type": "diloco", "sync_freq": 800, "outer_lr": 1, "outer_momentum": 0}
MODES = ["synchronous", "downpour", "elastic", "averaging", pytest.param(ONE_EXCHANGE, id="diloco")]
SOLVER = {"type": "sgd", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}
SPEC = {"batch_size": 8, "shuffle": False, "shards": 2, "solver": SOLVER}
ALONE_AND_TOGETHER = [*((mode, 1) for mode in (*MODES[:-1], ONE_EXCHANGE)), ("synchronous", 2)]
by_mode = pytest.mark.parametrize("mode", MODES)


@pytest.fixture
def model_file(tmp_path):
    return lambda changes: write_model(tmp_path, changes)


def plain(path, mode, batch_size=8):
    """One worker's run of one epoch. With one exchange, the elastic centre gets 0.9 of the way."""
    file = runpy.run_path(str(path))
    torch.manual_seed(0)
    model = file["build_model"]()
    start = [parameter.detach().clone() for parameter in model.parameters()]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = optim.SGD(trained, lr=0.1, momentum=0.9, weight_decay=0.1)
    loss_of = file.get("compute_loss", lambda m, b: nn.functional.cross_entropy(m(b[0]), b[1]))
    loader = torch.utils.data.DataLoader(
        file["train_data"](), batch_size, collate_fn=file.get("collate")
    )
    for batch in loader:
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        (loss[0] if isinstance(loss, tuple) else loss).backward()
        optimizer.step()
    if mode == "elastic":
        for parameter, first in zip(model.parameters(), start, strict=True):
            parameter.data = first + 0.9 * (parameter.data - first)
    return model


def assert_equal(run, model, atol=1e-5):
    torch.testing.assert_close(run.state_dict(), model.state_dict(), rtol=0, atol=atol)


BATCH_NORM = "def build_model(): return nn.Sequential(nn.Linear(4, 600), nn.BatchNorm1d(600), nn.Linear(600, 2))"  # noqa: E501


@by_mode
def test_batch_norm_learns_and_exports_its_statistics(train, model_file, mode):
    path = model_file(BATCH_NORM)
    run = train(path, mode=mode, **SPEC)
    assert_equal(run, plain(path, mode), atol=1e-4)
    keys = {"workers": 3, "epochs": 6, "solver": {"type": "adam", "lr": 0.05}}
    state = train(path, mode=mode, **SPEC | keys).state_dict()
    count = state["1.num_batches_tracked"]
    assert (count.dtype, count.shape) == (torch.int64, ())
    assert 12 <= count <= 96
    assert (state["1.running_var"] > 0).all()


TIED = """
def build_model():
    model = nn.Sequential(nn.Linear(4, 40), nn.Linear(40, 40), nn.Linear(40, 40), nn.Linear(40, 2))
    model[2].weight = model[1].weight
    return model
"""


@by_mode
def test_tied_weights_are_updated_once_and_stored_once(train, model_file, tmp_path, mode):
    path = model_file(TIED)
    run, model = train(path, mode=mode, **SPEC), plain(path, mode)
    assert_equal(run, model)
    exported = run.export(tmp_path / "out")
    assert "2.weight" not in safetensors.torch.load_file(exported)
    safetensors.torch.load_model(model, exported)
    assert model[1].weight is model[2].weight


# A pause waits for a replica's batch, until the gate has made it late.
AVERAGING = pytest.param({"type": "averaging", "sync_freq": 2}, marks=pytest.mark.long)


@pytest.mark.parametrize("mode", ["synchronous", "downpour", AVERAGING])
def test_tied_weights_on_two_shards_resume(client, model_file, tmp_path, mode):
    path = model_file(
        f"""{TIED}
import os, time
GATE = {str(tmp_path / "open")!r}
def compute_loss(model, batch):
    while torch.equal(batch[0], train_data()[32:40][0]) and not os.path.exists(GATE):
        time.sleep(0.01)
    return nn.functional.cross_entropy(model(batch[0]), batch[1])
"""
    )
    run = client.submit(rainband.RunSpec(model=path, mode=mode, **SPEC))
    wait_for(lambda: run.info().steps == 4)
    run.pause()
    assert run.wait(timeout=60).state == "paused"
    (tmp_path / "open").touch()
    run.resume()
    assert run.wait(timeout=60).state == "completed"
    assert_equal(run, plain(path, mode))


BRANCHES = """
def build_model():
    return nn.ModuleDict({name: nn.Linear(4, 2) for name in ("always", "sometimes", "never")})
def compute_loss(model, batch):
    logits, chosen = model["always"](batch[0]), batch[0][:, 1] > 1.4
    if chosen.any():
        logits = logits + model["sometimes"](batch[0]) * chosen[:, None]
    return nn.functional.cross_entropy(logits, batch[1])
"""


@pytest.mark.parametrize(("mode", "workers"), ALONE_AND_TOGETHER)
def test_a_parameter_without_a_gradient_gets_no_decay_or_momentum(train, model_file, mode, workers):
    path = model_file(BRANCHES)
    used = (runpy.run_path(str(path))["train_data"]().tensors[0][:, 1] > 1.4).view(8, 8).any(1)
    assert 0 < used.sum() < 8
    assert_equal(train(path, mode=mode, workers=workers, **SPEC), plain(path, mode, 8 * workers))


@by_mode
def test_traffic_follows_the_part_that_is_not_frozen(train, model_file, mode):
    path = model_file("""
def build_model():
    frozen = nn.Sequential(nn.Linear(4, 500), nn.Linear(500, 500)).requires_grad_(False)
    return nn.Sequential(frozen, nn.Linear(500, 2))
""")
    run = train(path, mode=mode, transport="grpc", collect_stats=True, **SPEC)
    assert_equal(run, plain(path, mode))
    assert sum(s.bytes_in + s.bytes_out for s in run.info().stats.servers) < 4 * 500 * 500 / 4


@by_mode
def test_other_dtypes_are_carried_bit_for_bit_and_trained(train, model_file, mode):
    path = model_file("""
DTYPES = torch.bfloat16, torch.float16, torch.float64
def build_model():
    return nn.ParameterList(torch.randn(700, dtype=dtype) for dtype in DTYPES for _ in range(2))
def compute_loss(model, batch):
    return sum(model[n].double().sum() + 0 * model[n + 1].double().sum() for n in (0, 2, 4))
""")
    keys = {"solver": {"type": "sgd", "lr": 0.125}, "workers": 2, "transport": "grpc"}
    state = train(path, mode=mode, **SPEC | keys).state_dict()
    torch.manual_seed(0)
    for name, start in runpy.run_path(str(path))["build_model"]().state_dict().items():
        assert state[name].dtype == start.dtype
        assert torch.equal(state[name], start) if int(name) % 2 else (state[name] < start).all()


def test_updates_too_small_for_bfloat16_add_up_on_the_servers(train, model_file):
    path = model_file("""
def build_model(): return nn.ParameterList([torch.ones(4, dtype=torch.bfloat16)])
def compute_loss(model, batch): return model[0].sum()
""")
    run = train(path, batch_size=1, solver={"type": "sgd", "lr": 2**-11})
    assert run.state_dict()["0"].tolist() == [1 - 64 * 2**-11] * 4


def test_batches_of_seven_and_one_equal_one_of_eight(train, model_file):
    path = model_file("whole = train_data\ndef train_data(): return TensorDataset(*whole()[:8])")
    assert_equal(train(path, workers=2, **SPEC | {"batch_size": 7}), plain(path, "synchronous"))


@by_mode
def test_fewer_batches_than_workers_finish(train, model_file, mode):
    path = model_file("")
    info = train(path, mode=mode, workers=3, epochs=2, **SPEC | {"batch_size": 64}).info()
    assert (info.steps, info.samples) == (2, 128)


@by_mode
def test_dropout_and_augmentation_differ_by_batch_and_repeat_with_the_seed(train, model_file, mode):
    path = model_file("""
import random, numpy
class Noisy:
    def __len__(self): return 64
    def __getitem__(self, index): return torch.rand(()) + random.random() + numpy.random.rand()
def train_data(): return Noisy()
def train_loop(run):
    for batch in run.batches():
        kept = nn.functional.dropout(torch.arange(40.0) ** 3)
        run.log(**{f"noise {batch.sum()} {kept.sum()}": 1})
        run.step(0.0)
""")

    mode = {"optimizer_on": "servers"} if mode == "synchronous" else mode

    def draws(**keys):
        logged = [
            p for p in train(path, mode=mode, epochs=2, **SPEC | keys).metrics() if p.kind == "log"
        ]
        return {word for point in logged for name in point.values for word in name.split()[1:]}

    alone = draws()
    assert len(alone) == 2 * 16
    assert draws(workers=3) == alone
    assert draws(seed=1).isdisjoint(alone)


POISON = """
def compute_loss(model, batch, params):
    loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
    poisoned = params["always"] or torch.equal(batch[0], train_data()[16:24][0])
    return loss * float("inf") if poisoned and model.training else loss
"""


@pytest.mark.parametrize(
    ("mode", "skipped"),
    [
        ("synchronous", 2),
        ("downpour", 1),
        ({"type": "elastic", "sync_freq": 1}, 1),
        ({"type": "averaging", "sync_freq": 1}, 1),
    ],
)
def test_a_gradient_that_is_not_finite_is_skipped_everywhere_and_counted(
    train, client, model_file, mode, skipped
):
    path, keys = model_file(TIED + POISON), SPEC | {"mode": mode, "workers": 2}
    workers = {"min_workers": 2} if skipped == 2 else {"workers": 1}
    run = train(path, params={"always": False}, **keys | workers)
    assert (run.info().skipped, run.info().samples) == (skipped, 64 - 8 * skipped)
    assert all(tensor.isfinite().all() for tensor in run.state_dict().values())
    failed = client.submit(rainband.RunSpec(model=path, params={"always": True}, epochs=9, **keys))
    assert "10 results in a row, up to step" in failed.wait(timeout=60).failure.message


RAGGED = """
def train_data():
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randn(1 + n % 5, 4, generator=generator) for n in range(64)]
    return [{"tokens": tokens, "id": f"s{n}"} for n, tokens in enumerate(rows)]
eval_data = train_data
def collate(samples):
    return {"nested": {"rows": [s["tokens"] for s in samples]}, "ids": [s["id"] for s in samples]}
def compute_loss(model, batch):
    tokens = torch.cat(batch["nested"]["rows"])
    return nn.functional.cross_entropy(model(tokens), (tokens[:, 0] > 0).long()), len(tokens)
"""


@pytest.mark.parametrize(("mode", "workers"), ALONE_AND_TOGETHER)
def test_ragged_micro_batches_weighted_by_tokens_equal_the_whole(train, model_file, mode, workers):
    path = model_file(RAGGED)
    run = train(path, mode=mode, workers=workers, micro_batch_size=3, **SPEC)
    model, file = plain(path, mode, 8 * workers), runpy.run_path(str(path))
    assert_equal(run, model)
    loss, _ = file["compute_loss"](model, file["collate"](file["eval_data"]()))
    assert run.info().eval["loss"] == pytest.approx(loss.item(), abs=1e-6)


def test_a_micro_batch_is_all_that_the_model_sees_at_once(train, model_file):
    path = model_file("""
def compute_loss(model, batch):
    assert len(batch[0]) <= 3
    return nn.functional.cross_entropy(model(batch[0]), batch[1])
""")
    assert train(path, micro_batch_size=3, **SPEC).info().steps == 8


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        (RAGGED + "del collate", "define collate(samples) to pad them"),
        (
            "def train_data(): return torch.utils.data.ChainDataset([])",
            'use rainband.data.Files("parts/*.npz")',
        ),
    ],
    ids=["ragged", "iterable"],
)
def test_data_that_cannot_be_batched_points_the_way(client, model_file, changes, advice):
    result = client.submit(rainband.RunSpec(model=model_file(changes))).wait(timeout=60)
    assert advice in result.failure.message


def test_files_give_every_sample_once_an_epoch(train, model_file, tmp_path):
    for number, ids in enumerate(torch.arange(100).split(9)):
        safetensors.torch.save_file({"id": ids.clone()}, tmp_path / f"part-{number}.safetensors")
    path = model_file(f"""
import rainband
def build_model(): return nn.ParameterList([torch.zeros(100)])
def train_data(): return rainband.data.Files({str(tmp_path / "part-*")!r}, window=2)
def compute_loss(model, batch): return -model[0][batch["id"]].sum()
del eval_data
""")
    mode, solver = {"type": "downpour", "damping": "none"}, {"type": "sgd", "lr": 1}
    run = train(path, mode=mode, solver=solver, workers=3, batch_size=7, epochs=2)
    assert run.state_dict()["0"].tolist() == [2] * 100
