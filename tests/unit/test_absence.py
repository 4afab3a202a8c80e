"""Silent nodes and unreachable servers, with the coordinator's clock in the test's hands."""

import pytest

from rainband_coordinator.decide import first_worker, generations, steering
from rainband_coordinator.decide.absence import HEALING_SECONDS, PATIENCE_SECONDS
from rainband_coordinator.decide.cluster import RESTART_SECONDS, SILENCE_SECONDS, Cluster
from rainband_coordinator.decide.reach import probes
from rainband_coordinator.decide.records import Concerns, Intent, Node, Origin, Progress, State
from rainband_coordinator.decide.staffing import HAND_OVER_SECONDS
from tests.unit.test_cluster import make_run

ON_WORKERS, ON_SERVERS = {"optimizer_on": "workers"}, {"optimizer_on": "servers"}
LONG = SILENCE_SECONDS + PATIENCE_SECONDS + 1


class Scene:
    """Every node is on a machine of its own. The run has trained beyond its checkpoint."""

    def __init__(self, mode, nodes, **keys):
        self.run, self.now, self.silent = make_run(mode=mode, **keys), 0.0, set()
        self.cluster = Cluster([self.run], now=0)
        for name in nodes.split():
            self.attach(name)
        self.cluster.reconcile(0)
        first_worker.accept(
            self.life, Origin(model_bytes=1000, sha256=""), 1000, self.run.spec_json
        )
        self.cluster.reconcile(0)
        self.run.progress, self.run.begun = Progress(steps=50, frontier=100), 1
        self.wait(2)

    @property
    def life(self):
        return self.cluster.runs[self.run.id]

    @property
    def servers(self):
        return [shard.name for shard in self.run.shards]

    @property
    def seats(self):
        return {number: seat.name for number, seat in self.run.seats.items()}

    def attach(self, name, address=None):
        self.silent.discard(name)
        node = Node(name, name, name[0] == "w", address or name, memory=10**9, host=name)
        node.is_remote = True
        self.cluster.attach(node, self.now)

    def says(self, name, **links):
        self.cluster.nodes[name].links = {
            server: "" if is_reached else f"cannot reach {server}"
            for server, is_reached in links.items()
        }

    def wait(self, seconds, silent=""):
        self.silent.update(silent.split())
        for _ in range(round(seconds * 2)):
            self.now += 0.5
            for node in self.cluster.nodes.values():
                if node.connected and node.id not in self.silent:
                    self.cluster.heard(node, self.now)
            self.cluster.expire(self.now)
            if self.life.needs_checkpoint:
                generations.restore_from(self.life, self.run.saved)
            self.cluster.reconcile(self.now)


@pytest.mark.parametrize("mode", [ON_WORKERS, ON_SERVERS])
def test_a_head_that_hears_nobody_for_an_hour_changes_nothing(mode):
    scene = Scene(mode, "w0 w1 s0", workers=2)
    scene.wait(3600, silent="w0 w1 s0")
    assert scene.run.reason == "waiting for w0 and w1 to reconnect"
    for name in ("w1", "s0", "w0"):
        scene.attach(name)
        scene.wait(HEALING_SECONDS - 1)
    assert (scene.seats, scene.servers, scene.run.generation) == ({1: "w0", 2: "w1"}, ["s0"], 1)


@pytest.mark.parametrize("mode", [ON_WORKERS, ON_SERVERS])
def test_nor_does_one_whose_connections_are_all_closed_on_the_way(mode):
    scene = Scene(mode, "w0 s0")
    for node in scene.cluster.nodes.values():
        scene.cluster.detach(node, scene.now)
    scene.wait(LONG)
    assert (list(scene.run.away), scene.servers) == ([1], ["s0"])


def test_a_restarted_head_waits_for_other_machines_although_it_has_nodes_of_its_own():
    scene = Scene(ON_WORKERS, "w0 s0")
    scene.cluster = Cluster([scene.run], scene.now)
    scene.attach("w1")
    scene.attach("s1")
    scene.wait(RESTART_SECONDS + PATIENCE_SECONDS - 1)
    assert (list(scene.run.away), scene.servers) == ([1], ["s0"])
    scene.wait(3)
    assert (scene.run.away, scene.servers) == ({}, ["s1"])


def test_the_spare_that_took_a_silent_workers_place_gives_it_back():
    scene = Scene(ON_WORKERS, "w0 w1 s0")
    scene.wait(30, silent="w0")
    assert scene.seats == {2: "w1"}
    scene.attach("w0")
    scene.wait(1)
    assert scene.run.staying == [1]


@pytest.mark.parametrize(("heard", "away"), [([1], [1]), ([], [])])
def test_a_silent_worker_is_given_up_in_the_end_unless_shard_0_hears_it(heard, away):
    scene = Scene(ON_WORKERS, "w0 w1 s0", workers=2)
    scene.life.concerns = Concerns(heard=heard)
    scene.wait(LONG, silent="w0")
    assert list(scene.run.away) == away
    assert ("w0" in scene.cluster.nodes) == bool(away)


@pytest.mark.parametrize(("is_reached", "servers"), [(True, ["s0"]), (False, ["s1"])])
def test_a_silent_server_with_the_model_is_given_up_in_the_end_unless_reached(is_reached, servers):
    scene = Scene(ON_SERVERS, "w0 s0 s1")
    scene.says("w0", s0=is_reached, s1=True)
    scene.wait(PATIENCE_SECONDS, silent="s0")
    assert (scene.servers, scene.run.generation) == (["s0"], 1)
    scene.wait(SILENCE_SECONDS + 1)
    assert scene.servers == servers


def test_draining_a_silent_server_gives_it_up_at_once():
    scene = Scene(ON_SERVERS, "w0 s0 s1")
    scene.wait(SILENCE_SECONDS + 1, silent="s0")
    scene.cluster.find_node("s0").drained = True
    scene.wait(1)
    assert scene.servers == ["s1"]


@pytest.mark.parametrize(("silent", "servers"), [("s0 w0", ["s1"]), ("s0 w0 w1", ["s0"])])
def test_a_server_that_only_sums_is_replaced_at_once_if_half_the_workers_are_here(silent, servers):
    scene = Scene(ON_WORKERS, "w0 w1 w2 s0 s1", workers=3)
    scene.wait(SILENCE_SECONDS + 1, silent=silent)
    assert scene.servers == servers


def test_a_server_that_is_back_at_another_address_keeps_its_shard():
    scene = Scene(ON_SERVERS, "w0 s0 s1")
    scene.wait(20, silent="s0")
    scene.attach("s0", "elsewhere")
    scene.wait(LONG)
    assert ([shard.address for shard in scene.run.shards], scene.run.generation) == (
        ["elsewhere"],
        1,
    )


def test_a_server_that_one_worker_cannot_reach_is_suspended_until_it_can():
    scene = Scene(ON_WORKERS, "w0 w1 s0 s1", workers=2, shards=2)
    scene.says("w0", s0=False, s1=True)
    scene.wait(LONG)
    assert (scene.servers, scene.seats) == (["s1"], {1: "w0", 2: "w1"})
    assert [each.message for each in scene.run.suspended.values()] == ["from w0: cannot reach s0"]
    assert scene.cluster.suspensions_of(scene.cluster.nodes["s0"]) == [scene.run]
    assert probes([scene.run], scene.cluster.nodes) == {"w0": ["s0", "s1"], "w1": ["s1"]}
    scene.says("w0", s0=True, s1=True)
    scene.run.begun = scene.run.generation
    scene.wait(1)
    assert (scene.servers, scene.run.suspended) == (["s0", "s1"], {})


def test_servers_that_hold_the_model_save_it_before_the_run_moves():
    scene = Scene(ON_SERVERS, "w0 s0 s1")
    scene.says("w0", s0=False)
    scene.wait(1)
    assert (scene.run.intent, probes([scene.run], scene.cluster.nodes)) == (
        None,
        {"w0": ["s0", "s1"]},
    )
    scene.says("w0", s0=False, s1=True)
    scene.wait(1)
    assert (scene.run.intent, scene.servers) == (Intent.MOVE, ["s0"])


def test_of_two_servers_that_cannot_reach_each_other_one_is_suspended():
    scene = Scene(ON_WORKERS, "w0 s0 s1", shards=2)
    scene.says("s1", s0=False)
    scene.wait(LONG)
    assert (scene.servers, list(scene.run.suspended), scene.run.generation) == (["s0"], ["s1"], 2)


def test_a_worker_that_reaches_no_server_is_suspended_once_the_run_has_gone_on_without_it():
    scene = Scene(ON_WORKERS, "w0 w1 s0 s1", workers=2)
    scene.says("w0", s0=False, s1=False)
    scene.wait(LONG)
    assert (scene.run.suspended, scene.run.generation) == ({}, 1)
    scene.run.progress = Progress(steps=51)
    scene.wait(1)
    assert {key: each.message for key, each in scene.run.suspended.items()} == {
        "w0": "it cannot reach s0"
    }


def test_an_idle_worker_is_tried_when_the_only_one_cannot_reach_the_only_server():
    scene = Scene(ON_SERVERS, "w0 w1 s0")
    scene.says("w0", s0=False)
    scene.wait(10)
    assert scene.seats == {1: "w0"}
    scene.wait(10)
    assert (scene.seats, scene.run.suspended) == ({1: "w0", 2: "w1"}, {})


def test_none_is_tried_while_the_server_hears_the_worker_whose_probes_fail():
    scene = Scene(ON_SERVERS, "w0 w1 s0")
    scene.says("w0", s0=False)
    scene.life.concerns = Concerns(heard=[1])
    scene.wait(30)
    assert scene.seats == {1: "w0"}


def test_with_no_other_server_the_run_waits_and_says_why_and_can_be_stopped():
    scene = Scene(ON_WORKERS, "w0 s0")
    scene.says("w0", s0=False)
    scene.life.concerns = Concerns(overdue=[1], is_stranded=True)
    scene.wait(3600)
    assert (scene.seats, list(scene.run.suspended)) == ({1: "w0"}, ["s0"])
    assert scene.run.reason == "waiting for w0, which cannot reach s0"
    scene.run.progress = Progress(steps=60)  # as over connections that are still open
    steering.stop(scene.life)
    scene.wait(PATIENCE_SECONDS - 1)
    assert scene.seats
    scene.wait(2)
    assert (scene.seats, scene.run.intent) == ({}, Intent.STOP)


@pytest.mark.parametrize(("overdue", "seats"), [([], {1: "w0"}), ([1], {})])
def test_a_worker_that_is_to_leave_may_take_any_time_to_hand_in_but_not_to_hang(overdue, seats):
    scene = Scene(ON_WORKERS, "w0 s0")
    scene.life.concerns = Concerns(heard=[1], overdue=overdue)
    scene.cluster.nodes["w0"].drained = True
    scene.wait(10 * HAND_OVER_SECONDS)
    assert scene.seats == seats


def test_a_pause_with_no_server_waits_a_while_for_one_to_save_the_steps():
    scene = Scene(ON_WORKERS, "w0 s0")
    scene.wait(SILENCE_SECONDS + 1, silent="s0")
    scene.cluster.nodes["s0"].drained = True
    scene.wait(1)
    steering.pause(scene.life)
    scene.wait(PATIENCE_SECONDS - 1)
    assert (scene.run.state, scene.run.reason) == (State.RUNNING, "waiting for a parameter server")
    scene.wait(2)
    assert scene.run.state == State.PAUSED


def test_a_server_that_is_being_drained_is_awaited_like_any_other():
    scene = Scene(ON_SERVERS, "w0 s0 s1")
    scene.cluster.nodes["s0"].drained = True
    scene.wait(PATIENCE_SECONDS, silent="s0")
    assert (scene.servers, scene.run.intent) == (["s0"], Intent.MOVE)


@pytest.mark.parametrize(
    ("nodes", "closed", "servers"),
    [("w0 s0 s1", "s0", ["s1"]), ("w0 s0", "s0", ["s0"]), ("w0 w1 s0 s1", "s0 w0", ["s0"])],
    ids=["a kill", "nobody to take its place", "a reset on the way"],
)
def test_a_closed_connection_is_a_death_only_alone_and_with_a_successor(nodes, closed, servers):
    scene = Scene(ON_SERVERS, nodes, workers=nodes.count("w"))
    for name in closed.split():
        scene.cluster.detach(scene.cluster.nodes[name], scene.now)
    scene.wait(5)
    assert scene.servers == servers


def test_a_worker_that_keeps_coming_and_going_does_not_keep_a_dead_server_in_its_place():
    scene = Scene(ON_WORKERS, "w0 w1 s0 s1", workers=2)
    for turn in range(4):
        scene.wait(SILENCE_SECONDS + 1, silent="w1" if turn == 0 else "w1 s0")
        scene.attach("w1")
        scene.wait(3)
    assert scene.servers == ["s1"]


def test_where_each_worker_misses_another_server_the_run_takes_one_that_some_worker_reaches():
    scene = Scene(ON_WORKERS, "w0 w1 s0 s1", workers=2, shards=2)
    scene.says("w0", s0=False, s1=True)
    scene.says("w1", s0=True, s1=False)
    scene.wait(5)
    assert (scene.servers, list(scene.life.reach.cut_off)) == (["s0"], [1])


@pytest.mark.parametrize(("with_state", "away"), [([1, 2], []), ([1], [1])])
def test_a_pause_gives_up_a_worker_that_only_shard_0_hears_if_another_has_the_state(
    with_state, away
):
    scene = Scene(ON_WORKERS, "w0 w1 s0", workers=2)
    scene.life.concerns = Concerns(heard=[1, 2], seats_with_state=with_state)
    steering.pause(scene.life)
    scene.wait(LONG, silent="w0")
    assert list(scene.run.away) == away


def test_a_server_that_is_killed_just_after_a_cut_is_replaced_at_once():
    scene = Scene(ON_WORKERS, "w0 s0 s1")
    scene.wait(10, silent="w0")
    scene.attach("w0")
    scene.cluster.detach(scene.cluster.nodes["s0"], scene.now)
    scene.wait(1)
    assert scene.servers == ["s1"]
