"""A run's only worker keeps its gradients, since nobody else needs them."""

import pytest

from tests.support.normed_loop import BATCH_SIZE, MODEL_BYTES, SOLVER, assert_equals_plain_pytorch
from tests.support.reference import MODELS

STEPS = 8


@pytest.mark.parametrize("transport", ["network", "grpc"])
def test_the_servers_get_next_to_nothing_and_the_model_is_plain_pytorchs(train, transport):
    run = train(
        MODELS / "normed.py",
        mode={"type": "synchronous", "optimizer_on": "workers"},
        params={"samples": STEPS * BATCH_SIZE},
        batch_size=BATCH_SIZE,
        solver=SOLVER,
        shuffle=False,
        shards=2,
        transport=transport,
        collect_stats=True,
    )
    servers = run.info().stats.servers
    assert servers
    assert sum(server.bytes_in for server in servers) < MODEL_BYTES / 100
    assert_equals_plain_pytorch(run, STEPS, workers=1)
