"""What an ordinary step asks of a GPU, counted on a CPU that stages its buffers as a GPU does."""

import json
from collections import Counter
from pathlib import Path
from statistics import median_low

import pytest

from tests.support.commands import AS_IF_IN_COMPANY

MODELS = Path(__file__).parents[1] / "support" / "models"

MODEL_BYTES = 12 * 512 * 512 * 4
"""In 24 stripes on two shards, and in as many chunks or more."""
ON_WORKERS = {"type": "synchronous", "optimizer_on": "workers"}


@pytest.fixture
def costs_of(train, tmp_path):
    """Those of the median batch."""

    def costs_of(more=AS_IF_IN_COMPANY, **keys):
        model = tmp_path / "model.py"
        model.write_text((MODELS / "staged.py").read_text() + more)
        keys = {"shards": 2, "transport": "network", "mode": ON_WORKERS} | keys
        solver = {"type": "adamw", "lr": 1e-4, "clip_norm": 1}
        train(
            model,
            params={"folder": str(tmp_path)},
            batch_size=4,
            max_steps=14,
            solver=solver,
            **keys,
        )
        logs = [file.read_text().splitlines() for file in tmp_path.glob("costs-*")]
        batches = [Counter(json.loads(line)) for log in logs for line in log[7:]]  # past the audits
        names = {name for batch in batches for name in batch}
        return +Counter({name: median_low(batch[name] for batch in batches) for name in names})

    return costs_of


def test_a_worker_alone_reads_a_few_numbers_and_moves_nothing_else(costs_of):
    costs = costs_of("", transport="auto")
    assert costs.pop("downloaded") <= 32
    assert costs == {"waits": 1, "downloads": 1}


@pytest.mark.parametrize(
    ("keys", "share", "most_launches"),
    [
        ({}, 1, 1),
        ({"transport": "auto"}, 1, 1),
        ({"compression": "bf16"}, 1 / 2, 5),
        ({"compression": "int8"}, 1 / 4, 5),
    ],
    ids=["lane", "shared memory", "bf16", "int8"],
)
def test_a_step_waits_once_and_copies_and_codes_in_large_spans(
    costs_of, keys, share, most_launches
):
    costs = costs_of(**keys)
    assert costs.pop("downloaded") == pytest.approx(share * MODEL_BYTES, rel=0.03)
    assert costs.pop("waits") == 1
    assert costs.pop("downloads") <= 7  # three spans, buffers, weight, losses and checksum
    assert costs.pop("uploads") <= 2  # the mean and the buffers
    assert costs.pop("launches") <= most_launches
    assert not costs


def test_the_mean_of_topk_is_unpacked_on_the_host_and_goes_up_at_once(costs_of):
    costs = costs_of(compression="topk")
    assert (costs["waits"], costs["uploads"]) == (1, 3)  # positions, values and the buffers


@pytest.mark.parametrize("mode", ["elastic", "diloco"])
def test_a_replica_never_waits_between_its_exchanges(costs_of, mode):
    keys = {"fragments": 1, "delay": 1} if mode == "diloco" else {}
    assert not costs_of(mode={"type": mode, "sync_freq": 6, **keys})


def test_a_gradient_that_the_loop_keeps_leaves_no_unmapped_memory_pinned(costs_of):
    keeping = """
import gc
def train_loop(run):
    for step in run.steps():
        for batch in step:
            step.backward(*compute_loss(run.model, batch, run.params))
        gradients = [parameter.grad for parameter in run.model.parameters()]
        run.optimizer.step()
        gc.collect(1)
"""
    costs = costs_of(AS_IF_IN_COMPANY + keeping, transport="auto")
    assert costs["waits"] == 1
    assert "pinned and unmapped" not in costs
