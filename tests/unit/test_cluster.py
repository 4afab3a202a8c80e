"""The coordinator's decisions, with the clock in the test's hands."""

import pytest

from rainband.spec import RunSpec
from rainband_coordinator.decide import first_worker, seating
from rainband_coordinator.decide.cluster import RESTART_SECONDS, SILENCE_SECONDS, Cluster
from rainband_coordinator.decide.records import Failure, Intent, Node, Origin, Run, State


def make_run(name="a", **keys):
    spec = RunSpec(model="model.py", **keys)
    return Run(id=name, name=name, spec_json=spec.to_json(), submitted_at=0)


def start(run, workers, servers=1):
    cluster = Cluster([run], now=0)
    for number in range(workers):
        cluster.attach(Node(f"w{number}", f"w{number}", True), 0)
    for number in range(servers):
        cluster.attach(Node(f"s{number}", f"s{number}", False, memory=10**9), 0)
    cluster.reconcile(0)
    first_worker.accept(
        cluster.runs[run.id], Origin(model_bytes=1000, sha256=""), 10, run.spec_json
    )
    cluster.reconcile(0)
    return cluster


def run_clock(cluster, start, stop, heard=()):
    for tenth in range(round(start * 10), round(stop * 10) + 1):
        for name in heard:
            cluster.heard(cluster.nodes[name], tenth / 10)
        cluster.expire(tenth / 10)
        cluster.reconcile(tenth / 10)


@pytest.mark.parametrize(
    ("workers", "servers", "reason"),
    [
        (1, 1, "waiting for workers: it needs 2 and the cluster has 1"),
        (2, 0, "waiting for a parameter server"),
    ],
)
def test_a_run_that_waits_says_why(workers, servers, reason):
    run = make_run(workers=2, min_workers=2)
    start(run, workers, servers)
    assert (run.state, run.reason) == (State.QUEUED, reason)


def test_a_silent_worker_loses_its_seat_to_a_spare():
    run = make_run()
    cluster = start(run, workers=2)
    run_clock(cluster, 0, SILENCE_SECONDS - 0.1, heard=["w1", "s0"])
    assert {number: seat.name for number, seat in run.seats.items()} == {1: "w0"}
    run_clock(cluster, SILENCE_SECONDS, SILENCE_SECONDS, heard=["w1", "s0"])
    assert {number: seat.name for number, seat in run.seats.items()} == {2: "w1"}


def test_a_new_generation_awaits_no_trainer_that_has_yet_to_open_its_data():
    run = make_run(workers=2, mode={"optimizer_on": "workers"})
    cluster = start(run, workers=2)
    run.seats[2].held = True
    cluster.detach(cluster.nodes["s0"], 0)
    run_clock(cluster, 0, 1)
    assert (run.shards, run.last_old_seat) == ([], 1)


def test_a_coordinator_that_was_frozen_blames_no_node():
    cluster = start(make_run(), workers=1)
    assert not cluster.expire(now=600)
    run_clock(cluster, 600, 600 + SILENCE_SECONDS)
    assert not any(node.connected for node in cluster.nodes.values())


def test_a_restarted_coordinator_keeps_the_placement_while_its_nodes_return():
    run = make_run()
    start(run, workers=1)
    cluster = Cluster([run], now=0)
    run_clock(cluster, 0, RESTART_SECONDS - 0.1)
    assert (run.generation, len(run.shards), run.reason) == (1, 1, "waiting for s0 to reconnect")
    run_clock(cluster, RESTART_SECONDS, RESTART_SECONDS)
    assert not run.shards


@pytest.mark.parametrize(("drained", "ending"), [(True, "left"), (False, "lost")])
def test_a_worker_that_was_told_to_leave_before_a_restart_is_not_lost(drained, ending):
    run = make_run()
    before = start(run, workers=1)
    before.nodes["w0"].drained = drained
    before.reconcile(0)
    cluster = Cluster([run], now=0)
    cluster.attach(Node("new-w0", "w0", True), 0)
    events = cluster.runs["a"].events
    assert [event.text for event in events if event.kind == "worker_left"] == [ending]
    assert any("was lost" in event.text for event in events) != drained


def test_after_a_restart_of_everything_a_run_is_placed_once_a_worker_is_back():
    run = make_run(shards=2)
    start(run, workers=1, servers=2)
    cluster = Cluster([run], now=0)
    for name in ("s0", "s1", "w0"):
        cluster.attach(Node(f"new-{name}", name, name == "w0", memory=10**9), 0)
        run.restore = run.saved
        cluster.reconcile(0)
    assert [shard.node for shard in run.shards] == ["new-s0", "new-s1"]


@pytest.mark.parametrize(("progress", "intent"), [(0, Intent.FAIL), (1, None)])
def test_failures_end_a_run_only_if_it_gets_no_further_between_them(progress, intent):
    run = make_run()
    cluster = start(run, workers=1)
    for attempt in range(1, 4):
        run.progress.frontier += progress
        seating.trainer_ended(cluster.runs["a"], attempt, Failure(message="boom"), now=attempt)
        cluster.reconcile(now=attempt + 0.9)
    assert run.intent == intent
