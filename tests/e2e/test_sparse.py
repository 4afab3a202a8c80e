"""Sparse embedding tables equal plain PyTorch, and cost only the rows that are touched."""

import pytest
import torch

import rainband
from tests.support.commands import write_model
from tests.support.models import tables
from tests.support.reference import BATCH_SIZE, MODELS, plain_loop, unshuffled_steps
from tests.support.waiting import wait_for

SPEC = {"batch_size": BATCH_SIZE, "shuffle": False, "shards": 2, "epochs": 2}
DATA = tables.train_data().tensors


def reference(optimizer, workers, steps=None, clip=None):
    torch.manual_seed(0)
    model = tables.build_model()
    optimizers = tables.build_optimizer(model, {"optimizer": optimizer})
    optimizers = optimizers if isinstance(optimizers, list) else [optimizers]

    def before_step(_):
        norm = torch.cat([p.grad.to_dense().flatten() for p in model.parameters()]).norm()
        for parameter in model.parameters():
            parameter.grad.mul_(min(clip / (norm.item() + 1e-6), 1))

    schedule = unshuffled_steps(120, workers, epochs=2)[:steps]
    plain_loop(
        model, optimizers, DATA, schedule, loss=tables.loss_on, before_step=clip and before_step
    )
    return model


def unscored(optimizer):
    """Params for a run whose evaluation nobody reads: each batch of it costs three lookups."""
    return {"optimizer": optimizer, "eval_samples": BATCH_SIZE}


def assert_equal(run, model):
    torch.testing.assert_close(run.state_dict(), model.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "adam"])
@pytest.mark.parametrize(
    ("mode", "workers"), [("synchronous", 3), ("downpour", 1), ("averaging", 1)]
)
def test_it_equals_plain_pytorch(train, optimizer, mode, workers):
    run = train(
        MODELS / "tables.py", params=unscored(optimizer), mode=mode, workers=workers, **SPEC
    )
    assert_equal(run, reference(optimizer, workers))


@pytest.mark.parametrize(("mode", "workers"), [("synchronous", 3), ("downpour", 1)])
def test_clipping_and_micro_batches_take_in_the_tables(train, mode, workers):
    keys = {"mode": mode, "workers": workers, "solver": {"clip_norm": 0.2}, "micro_batch_size": 3}
    run = train(MODELS / "tables.py", params=unscored("sgd"), **keys, **SPEC)
    assert_equal(run, reference("sgd", workers, clip=0.2))


def test_an_evaluation_sees_the_tables_of_its_step(train):
    keys = {"workers": 3, "eval": {"interval": 4, "batches": 30}}
    run = train(MODELS / "tables.py", params={"optimizer": "sgd"}, **keys, **SPEC)
    points = [point for point in run.metrics() if point.kind == "eval"]
    assert [point.step for point in points] == [4, 8, 12, 16, 20]
    for point in points:
        model = reference("sgd", 3, point.step)
        loss, table = tables.loss_on(model, DATA, range(120)), model.items.weight.square().sum()
        assert point.values == pytest.approx({"loss": loss.item(), "table": table.item()}, rel=2e-6)


@pytest.mark.parametrize("optimizer", ["adagrad", "adam"])
def test_tables_and_their_state_come_back_from_a_checkpoint(client, tmp_path, optimizer):
    model = tmp_path / "model.py"
    model.write_text(
        (MODELS / "tables.py").read_text()
        + f"""
import os, time
GATE = {str(tmp_path / "open")!r}
def compute_loss(model, batch):
    while torch.equal(batch[0], train_data()[60:64][0]) and not os.path.exists(GATE):
        time.sleep(0.01)
    return F.cross_entropy(model(batch[0]), batch[1])
"""
    )
    run = client.submit(rainband.RunSpec(model=model, params=unscored(optimizer), **SPEC))
    wait_for(lambda: run.info().steps == 15)
    run.pause()
    assert run.wait(timeout=60).state == "paused"
    (tmp_path / "open").touch()
    run.resume()
    assert run.wait(timeout=60).state == "completed"
    assert_equal(run, reference(optimizer, 1))


BIG = """
def build_model():
    return nn.Sequential(nn.Embedding(200_000, 2, sparse=True))
def train_data():
    return TensorDataset(torch.arange(64) * 3001, torch.arange(64) % 2)
eval_data = train_data
"""


@pytest.mark.parametrize("solver", ["sgd", "adagrad", "adam"])
def test_only_touched_rows_travel_with_the_specs_own_solver(train, tmp_path, solver):
    keys = {
        "solver": {"type": solver, "lr": 10 if solver == "sgd" else 1},
        "mode": "downpour",
        "workers": 2,
        "epochs": 20,
    }
    run = train(write_model(tmp_path, BIG), batch_size=16, shards=2, collect_stats=True, **keys)
    assert run.info().eval["accuracy"] > 0.9
    assert sum(s.bytes_in + s.bytes_out for s in run.info().stats.servers) < 200_000


@pytest.mark.parametrize(
    ("solver", "fault"),
    [
        ({"type": "sgd", "momentum": 0.9}, "momentum"),
        ({"type": "adagrad", "weight_decay": 0.1}, "weight_decay"),
        ({"type": "adamw"}, "weight_decay"),
        ({"type": "rmsprop"}, "RMSprop"),
    ],
)
def test_momentum_or_decay_on_a_table_is_refused(client, tmp_path, solver, fault):
    result = client.submit(rainband.RunSpec(model=write_model(tmp_path, BIG), solver=solver)).wait(
        60
    )
    assert result.failure.message.startswith(f"0.weight is sparse and cannot have {fault}; give it")
