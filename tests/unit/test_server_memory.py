"""Placement counts all that a server holds, and gives up on a run that keeps killing servers."""

import pytest

from rainband_coordinator.decide import first_worker
from rainband_coordinator.decide.cluster import Cluster
from rainband_coordinator.decide.records import Node, Origin, State
from rainband_coordinator.decide.seating import MAX_SERVER_LOSSES
from tests.unit.test_cluster import make_run, run_clock

MEMORY = 10**9


def start(*runs_and_sizes):
    cluster = Cluster([run for run, _ in runs_and_sizes], now=0)
    for number in range(sum(run.spec.workers for run, _ in runs_and_sizes)):
        cluster.attach(Node(f"w{number}", f"w{number}", True), 0)
    cluster.attach(Node("s0", "s0", False, memory=MEMORY), 0)
    cluster.reconcile(0)
    for run, size in runs_and_sizes:
        first_worker.accept(
            cluster.runs[run.id], Origin(model_bytes=size, sha256=""), 10, run.spec_json
        )
    cluster.reconcile(0)
    return cluster


def test_a_run_waits_for_the_memory_that_another_is_using():
    first, second = make_run("a"), make_run("b")
    cluster = start((first, MEMORY // 20), (second, MEMORY // 16))
    assert (first.state, second.state) == (State.RUNNING, State.QUEUED)
    assert second.reason == "waiting for 0.8 GB on the servers, which other runs are using"
    cluster.runs["a"].fail(None)
    cluster.reconcile(0)
    assert second.state == State.RUNNING


@pytest.mark.parametrize(
    ("save_updater", "state"),
    [(False, State.RUNNING), ("local", State.RUNNING), (True, State.FAILED)],
)
def test_the_optimizer_state_that_averaging_keeps_on_the_servers_counts(save_updater, state):
    run = make_run(workers=2, mode={"type": "averaging", "save_updater": save_updater})
    start((run, MEMORY // 20))
    assert run.state == state


def test_servers_that_keep_dying_fail_the_largest_run_and_no_other():
    large, small = make_run("a"), make_run("b")
    cluster = start((large, MEMORY // 20), (small, 1000))
    for death in range(MAX_SERVER_LOSSES):
        assert large.state == small.state == State.RUNNING
        now = 2.0 * death
        cluster.detach(cluster.nodes[large.shards[0].node], now)
        run_clock(cluster, now, now + 2, heard=["w0", "w1"])
        cluster.attach(Node(f"s{death + 1}", "s0", False, memory=MEMORY), now + 2)
        large.restore, small.restore = large.saved, small.saved
        cluster.reconcile(now + 2)
    assert (large.state, small.state) == (State.FAILED, State.RUNNING)
    assert "perhaps for lack of memory" in large.failure.message
