"""One group, on the shared cluster, against plain PyTorch."""

import pytest
import torch

import rainband
from tests.e2e.test_idioms import MODES, assert_is_plain, assert_reports_what_it_saved, spec_for
from tests.support import idioms, normed_loop
from tests.support.commands import write_model
from tests.support.idioms import MLP
from tests.support.reference import MODELS

ONE_GROUP_OF_TWO = {"workers": 1, "min_workers": 1, "processes_per_worker": 2}
ODD_ONE = """
def train_loop(run):
    optimizer = torch.optim.SGD(run.model.parameters(), 0.1)
    for step in run.steps():
        for batch in step:
            step.backward(loss_of(run.model, batch))
        optimizer.step()
        if run.is_lead:
            next(run.model.parameters()).data.mul_(0.5)
"""


@pytest.mark.parametrize("idiom", idioms.ANY_WORKERS)
def test_each_idiom_equals_the_plain_loop(train, tmp_path, idiom):
    source = idioms.ANY_WORKERS[idiom]
    path = write_model(tmp_path, MLP + source)
    assert_is_plain(train(path, **spec_for(source, "workers", 2) | ONE_GROUP_OF_TWO), path)


@pytest.mark.parametrize(("size", "batches"), [("auto", 3), (2, 5), (3, 2)])
def test_nothing_goes_through_a_server(train, size, batches):
    """With as many batches in a step as there are processes, with more, and with fewer."""
    run = train(
        MODELS / "normed.py",
        workers=3 if size == "auto" else 1,
        processes_per_worker=size,
        batches_per_step=batches,
        batch_size=normed_loop.BATCH_SIZE,
        shuffle=False,
        params={"samples": 6 * batches * normed_loop.BATCH_SIZE},
        solver=normed_loop.SOLVER,
        transport="network",
        collect_stats=True,
    )
    normed_loop.assert_equals_plain_pytorch(run, 6, batches)
    stats = run.info().stats
    assert (len(stats.workers), stats.max_staleness) == (1, 0)
    assert [(server.bytes_in, server.bytes_out) for server in stats.servers] == [(0, 0)]


def test_as_a_replica_it_is_synchronous_inside(train, tmp_path):
    """The average of one replica is itself, so the momentum too must outlast each exchange."""
    path = write_model(tmp_path, MLP)
    keys = spec_for("", "averaging", 2) | {"solver": normed_loop.SOLVER}
    grouped = train(path, **keys | ONE_GROUP_OF_TWO)
    synchronous = train(path, **keys | {"mode": MODES["workers"]})
    torch.testing.assert_close(grouped.state_dict(), synchronous.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("mode", ["elastic", "diloco"])
def test_a_group_equals_one_replica_with_batches_twice_as_large(train, tmp_path, mode):
    path = write_model(tmp_path, MLP)
    keys = {"mode": MODES[mode] | ({"delay": 1} if mode == "diloco" else {"overlap": False})}
    grouped = train(path, **spec_for("", mode, 2) | ONE_GROUP_OF_TWO | keys)
    alone = train(path, **spec_for("", mode, 1) | keys)
    torch.testing.assert_close(grouped.state_dict(), alone.state_dict(), rtol=0, atol=1e-5)
    assert_reports_what_it_saved(grouped, path)


def test_processes_that_differ_are_named(client, tmp_path):
    keys = spec_for("build_optimizer", "workers", 2) | ONE_GROUP_OF_TWO
    run = client.submit(rainband.RunSpec(model=write_model(tmp_path, MLP + ODD_ONE), **keys))
    result = run.wait(timeout=90)
    assert result.state == "failed"
    assert "process 1 of the group has another 0.weight" in result.failure.message


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"mode": "downpour"}, "this mode has on the servers"),
        ({"mode": {"optimizer_on": "servers"}}, "this mode has on the servers"),
        ({"deterministic": True}, "deterministic needs 1"),
        ({"gpus_per_worker": 4}, "each process has one GPU"),
        ({"processes_per_worker": "all"}, "it must be auto, or a whole number from 1 up"),
    ],
)
def test_what_a_group_cannot_do_is_refused(keys, words):
    with pytest.raises(rainband.SpecError, match=words):
        rainband.RunSpec(model="model.py", **{"processes_per_worker": 2} | keys)
