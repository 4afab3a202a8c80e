"""What the coordinator decides for a torchrun script, with the clock in the test's hands."""

import pytest

from rainband.job.captures import END
from rainband.spec import RunSpec
from rainband_coordinator.decide import gangs, steering
from rainband_coordinator.decide.absence import PATIENCE_SECONDS
from rainband_coordinator.decide.cluster import SILENCE_SECONDS, Cluster
from rainband_coordinator.decide.records import (
    Concerns,
    Failure,
    Gang,
    Node,
    RankReport,
    Run,
    State,
)

BOOM = Failure(message="boom")


def script(name="a", workers=2, owner="ann", **keys):
    spec = RunSpec(torchrun="train.py", workers=workers, **keys).with_defaults()
    fields = {"spec_json": spec.to_json(), "owner": owner, "submitted_at": 0}
    return Run(id=name, name=name, gang=Gang(), **fields)


class World:
    """Its trainers leave as soon as they are told to, unless it `lingers`."""

    def __init__(self, workers, *runs):
        self.cluster, self.now, self.silent, self.lingers = Cluster(runs, 0), 0.0, set(), False
        self.cluster.attach(Node("s", "s", False, memory=10**10), 0)
        self.attach(*(f"w{number}" for number in range(workers)))

    def __getitem__(self, run):
        return self.cluster.runs[run.id]

    def attach(self, *names):
        self.silent -= set(names)
        for name in names:
            node = Node(name, name, name != "s", memory=10**10, is_remote=True)
            self.cluster.attach(node, self.now)
        self.wait()

    def submit(self, run):
        self.cluster.runs |= Cluster([run], self.now).runs
        self.wait()
        return run

    def wait(self, seconds=2):
        for _ in range(round(seconds * 2)):
            self.now += 0.5
            for node in self.cluster.nodes.values():
                if node.connected and node.id not in self.silent:
                    self.cluster.heard(node, self.now)
            self.cluster.expire(self.now)
            self.cluster.reconcile(self.now)
            for life in () if self.lingers else self.cluster.active:
                for number in life.run.seats.keys() - set(life.run.staying):
                    gangs.trainer_ended(life, number, None, self.now)

    def cut_off(self, *names):
        self.silent |= set(names)
        self.wait(SILENCE_SECONDS + 1)

    def kill(self, name):
        self.cluster.detach(self.cluster.nodes[name], self.now)
        self.wait(4)

    def report(self, run, rank, **news):
        gangs.hear(self[run], RankReport(run.gang.start.seats[rank], **news), self.now)

    def crash(self, run, steps):
        self.report(run, 0, began_at=0, steps=steps, failure=BOOM)
        self.wait()

    def restart_coordinator(self):
        (run,) = (
            Run.model_validate_json(life.run.model_dump_json()) for life in self.cluster.active
        )
        self.cluster = Cluster([run], self.now)
        return run


def ranks(run):
    return run.gang.starts, run.gang.start.names


def test_it_waits_for_all_of_its_workers_and_holds_none_meanwhile():
    world = World(2, run := script(workers=3))
    assert (run.state, run.seats) == (State.QUEUED, {})
    assert "it needs 3 and the cluster has 2" in run.reason
    world.attach("w2")
    assert (run.state, ranks(run)) == (State.RUNNING, (1, ["w0", "w1", "w2"]))


def test_the_queue_gives_each_all_of_its_workers_or_none():
    world = World(3, first := script(), second := script("b"), small := script("c", workers=1))
    assert [len(run.seats) for run in (first, second, small)] == [2, 0, 1]
    for rank in (0, 1):
        world.report(first, rank, has_ended=True)
    world.wait()
    assert (first.state, first.gang.confirmed) == (State.COMPLETED, (1, END))
    assert ranks(second) == (1, ["w0", "w1"])


def test_fair_share_takes_a_whole_run_from_the_user_who_has_two():
    world = World(4, first := script(), second := script("b"))
    theirs = world.submit(script("c", workers=1, owner="bob"))
    assert [len(run.seats) for run in (first, second, theirs)] == [2, 0, 1]
    assert first.gang.starts == 1


def test_to_give_way_to_a_higher_priority_is_no_failure():
    world = World(2, run := script(max_restarts=0))
    urgent = world.submit(script("b", workers=1, priority=1))
    assert (len(run.seats), len(urgent.seats)) == (0, 1)
    world.report(urgent, 0, has_ended=True)
    world.wait()
    assert (run.state, ranks(run)) == (State.RUNNING, (2, ["w0", "w1"]))


def test_a_death_restarts_all_ranks_with_a_spare_and_on_a_new_generation():
    world = World(3, run := script())
    old = set(run.seats)
    world.kill("w0")
    assert (run.gang.starts, sorted(run.gang.start.names), run.generation) == (2, ["w1", "w2"], 2)
    assert old.isdisjoint(run.seats)


@pytest.mark.parametrize(("gain", "state"), [(0, State.FAILED), (1, State.RUNNING)])
def test_only_restarts_that_get_no_further_count(gain, state):
    world = World(4, run := script(max_restarts=2))
    for attempt in range(3):
        assert run.state == State.RUNNING
        world.crash(run, steps=10 + gain * attempt)
    assert run.state == state


@pytest.mark.parametrize("is_restarting", [False, True])
@pytest.mark.parametrize(
    ("order", "state"), [(steering.pause, State.PAUSED), (steering.stop, State.STOPPED)]
)
def test_a_pause_or_a_stop_waits_for_the_ranks_to_leave(order, state, is_restarting):
    world = World(3, run := script())
    world.lingers = True
    if is_restarting:
        world.crash(run, steps=1)
    order(world[run])
    world.wait(20)
    assert run.state == State.RUNNING
    assert all(run.seats[number].leaving for number in run.gang.start.seats)
    world.lingers = False
    world.wait()
    assert (run.state, run.gang.starts, run.seats) == (state, 1, {})


def test_a_resume_before_the_ranks_have_left_starts_them_again():
    world = World(2, run := script(max_restarts=0))
    world.lingers = True
    steering.pause(world[run])
    world.wait()
    steering.resume(world[run])
    world.lingers = False
    world.wait()
    assert (run.state, run.gang.starts, bool(run.shards)) == (State.RUNNING, 2, True)


def test_a_drain_moves_the_ranks_and_is_no_failure():
    world = World(3, run := script(max_restarts=0))
    world.cluster.nodes["w1"].drained = True
    world.wait()
    assert (run.gang.starts, sorted(run.gang.start.names)) == (2, ["w0", "w2"])


def test_a_worker_that_is_cut_off_and_returns_costs_no_restart():
    world = World(3, run := script())
    world.cut_off("w1")
    world.attach("w1")
    assert ranks(run) == (1, ["w0", "w1"])
    assert list(run.seats) == run.gang.start.seats  # the spare has been let go


def test_one_that_stays_away_is_replaced():
    world = World(3, run := script())
    world.cut_off("w1")
    world.wait(PATIENCE_SECONDS)
    assert (run.gang.starts, sorted(run.gang.start.names)) == (2, ["w0", "w2"])


def test_a_queued_run_takes_no_rank_while_another_is_away():
    world = World(2, run := script(), queued := script("b", workers=1))
    world.cut_off("w1")
    assert run.reason == "waiting for w1 to reconnect"
    world.attach("w1")
    assert (ranks(run), queued.seats) == ((1, ["w0", "w1"]), {})
    assert not run.gang.start.is_closing


def test_a_rank_that_returns_while_the_others_leave_is_told_to_leave_too():
    world = World(2, run := script())
    world.cut_off("w1")
    world.lingers = True
    world.crash(run, steps=1)
    world.attach("w1")
    world.lingers = False
    world.wait()
    assert run.gang.starts == 2


def test_a_stop_does_not_wait_for_a_rank_that_only_the_servers_hear():
    world = World(2, run := script())
    world[run].concerns = Concerns(heard=tuple(run.seats))
    world.cut_off("w1")
    steering.stop(world[run])
    world.wait()
    assert run.state == State.STOPPED


def test_the_death_of_a_finished_ranks_worker_disturbs_nobody():
    world = World(2, run := script(), script("b", workers=1))
    world.report(run, 1, has_ended=True)
    world.kill("w1")
    assert (run.gang.start.is_closing, run.reason) == (False, "")
    world.report(run, 0, has_ended=True)
    assert (run.state, run.gang.starts) == (State.COMPLETED, 1)


def test_a_rank_that_dies_before_its_files_are_here_has_not_finished():
    world = World(3, run := script())
    world.report(run, 1, has_ended=True, is_sending=True)
    world.kill("w1")
    assert run.gang.starts == 2


def test_a_restarted_coordinator_keeps_the_start_as_its_nodes_return_one_by_one():
    world = World(2, run := script())
    world.report(run, 1, has_ended=True)
    run = world.restart_coordinator()
    for name in ("w1", "s", "w0"):
        world.attach(name)
    assert (ranks(run), run.generation) == ((1, ["w0", "w1"]), 1)
    world.report(run, 0, has_ended=True)
    assert run.state == State.COMPLETED


def test_what_confirms_new_files_is_stored_at_once_and_nothing_else_is():
    world = World(2, run := script())
    stored = []
    for step in (4, 8, 16):
        world[run].dirty = False
        world.report(run, 0, stored=[(0, min(step, 7)), *[(8, step)] * (step >= 8)])
        world.report(run, 1, stored=[(0, step)])
        stored.append(world[run].dirty)
    assert (stored[1:], run.gang.confirmed) == ([True, False], (1, 16))
