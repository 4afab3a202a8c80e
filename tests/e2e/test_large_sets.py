"""A run on a very large set needs no memory for its order, and keeps the order that it began in."""

from rainband.data.order import ComputedOrder
from rainband.trainer.randomness.seeds import derive
from tests.support.commands import write_model
from tests.support.waiting import wait_for

LAZY = """
import os, pathlib, resource

class Lazy:
    def __init__(self, length): self.length = length
    def __len__(self): return self.length
    def __getitem__(self, index): return index

def train_data(params): return Lazy(params["samples"])
eval_data = train_data

def compute_loss(model, batch, params):
    if model.training:
        with pathlib.Path(params["log"]).open("a") as log:
            print(*batch.tolist(), file=log)
    return model(torch.ones(4)).square().sum()

def compute_metrics(model, batch):
    return {"peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}
"""


def logged(path):
    return [[int(word) for word in line.split()] for line in path.read_text().splitlines()]


def test_a_billion_samples_train_and_evaluate_in_little_memory(client, tmp_path):
    log = tmp_path / "log"
    params = {"samples": 10**9, "log": str(log)}
    run = client.submit(write_model(tmp_path, LAZY), params=params, eval={"interval": 2})
    info = wait_for(lambda: ((info := run.info()).eval or not info.is_active) and info)
    assert info.is_active, info.failure
    assert info.total_steps == 10**9 // 64
    assert info.eval["peak_mb"] < 1_500
    run.pause()
    run.wait(timeout=60)
    assert logged(log)[1] == ComputedOrder(10**9, derive(0, "order", 0))[64:128].tolist()


AS_IF_UPGRADED = """
from rainband.trainer.data import batches

def train_data(params):
    if pathlib.Path(params["log"]).exists():
        batches.MAX_STORED_ORDER = 0
    return Lazy(params["samples"])

_logging_loss = compute_loss

def compute_loss(model, batch, params):
    loss = _logging_loss(model, batch, params)
    if batches.MAX_STORED_ORDER:
        os._exit(1)
    return loss
"""


def test_a_later_trainer_and_its_loaders_keep_the_order_of_the_first_worker(train, tmp_path):
    """The first worker dies at its first batch, and its successor would have computed the order."""
    log = tmp_path / "log"
    params = {"samples": 16, "log": str(log)}
    train(write_model(tmp_path, LAZY + AS_IF_UPGRADED), params=params, loader_workers=1)
    by_the_first_worker, again = logged(log)
    assert by_the_first_worker == again != sorted(again)
