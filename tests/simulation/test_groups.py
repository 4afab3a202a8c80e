"""The coordinator's seating of groups, under seeded schedules of runs and faults."""

import random
from collections import Counter
from functools import cache

import pytest

from rainband.spec import RunSpec
from rainband_coordinator.decide import gangs, seating, steering
from rainband_coordinator.decide.cluster import Cluster
from rainband_coordinator.decide.grouping import by_machine, usable
from rainband_coordinator.decide.records import (
    Concerns,
    Failure,
    Gang,
    Node,
    Pool,
    Progress,
    Run,
    State,
)
from rainband_coordinator.decide.scheduler import suits
from rainband_coordinator.decide.staffing import GATHER_SECONDS

TICK = 0.5
FAULTS = (
    *("submit", "submit", "end", "kill", "kill_machine", "drain", "cut", "restart"),
    *("fail", "scale", "add_machine", "spare"),
)


@cache
def spec_json(**keys):
    if "torchrun" in keys:
        return RunSpec(**keys).with_defaults().to_json()
    return RunSpec(model="model.py", **keys).to_json()


class World:
    """Its trainers take up to `slowness` ticks to leave, and begin once they are enough."""

    def __init__(self, *machines, seed=0, slowness=0):
        self.random, self.slowness = random.Random(seed), slowness
        self.now, self.cluster = 0.0, Cluster([], 0)
        self.workers, self.cut_off, self.due, self.fired = {}, set(), [], Counter()
        self.machines = self.started = self.submitted = 0
        self.seatings = Counter()
        for size in machines:
            self.add_machine(size)
        self.wait(GATHER_SECONDS)

    @property
    def runs(self):
        return [life.run for life in self.cluster.active]

    def add_machine(self, size, device="cuda"):
        machine, self.machines = f"m{self.machines}", self.machines + 1
        for index in range(size):
            self.start(machine, index, device)

    def start(self, machine, index, device="cuda"):
        self.started += 1
        name = f"{machine}-{index}"
        self.workers[name] = f"id{self.started}", machine, index, device
        self.attach(name)

    def attach(self, name):
        key, machine, index, device = self.workers[name]
        node = Node(key, name, True, device=device, host=machine, device_pool=machine)
        node.is_remote, node.device_id = True, str(index) * (device == "cuda")
        self.cluster.attach(node, self.now)

    def node(self, name):
        return self.cluster.nodes.get(self.workers[name][0])

    def kill(self, name):
        if node := self.node(name):
            self.cluster.detach(node, self.now)
        return self.workers.pop(name)[1:]

    def submit(self, owner="ada", pool=None, **keys):
        self.submitted += 1
        name, gang = f"run{self.submitted}", Gang() if "torchrun" in keys else None
        fields = {"spec_json": spec_json(**keys), "owner": owner, "pool": pool, "gang": gang}
        run = Run(id=name, name=name, submitted_at=0, **fields)
        self.cluster.runs |= Cluster([run], self.now).runs
        return name

    def restart(self):
        stored = [Run.model_validate_json(run.model_dump_json()) for run in self.runs]
        self.cluster = Cluster(stored, self.now)
        for name in self.workers:
            self.after(self.random.uniform(0, 2), self.reattach, name)

    def reattach(self, name):
        if name in self.workers and self.workers[name][1] not in self.cut_off:
            self.attach(name)

    def end_trainer(self, run, number, failure=None, process=0):
        life = self.cluster.runs[run]
        if life.run.gang:
            gangs.trainer_ended(life, number, failure, self.now)
        else:
            seating.trainer_ended(life, number, failure, self.now, process)

    def groups(self, run):
        """By machine and size."""
        seats = self.cluster.runs[run].run.seats.values()
        return sorted((seat.host, len(seat.places)) for seat in seats)

    def after(self, seconds, call, *arguments):
        self.due.append((self.now + seconds, call, arguments))

    def wait(self, seconds):
        for _ in range(round(seconds / TICK)):
            self.tick()

    def tick(self):
        self.now += TICK
        due, self.due = self.due, [each for each in self.due if each[0] > self.now]
        for at, call, arguments in due:
            if at <= self.now:
                call(*arguments)
        for node in self.cluster.nodes.values():
            if node.connected and node.host not in self.cut_off:
                self.cluster.heard(node, self.now)
        self.cluster.expire(self.now)
        before = {run.id: run.last_seat for run in self.runs}
        self.cluster.reconcile(self.now)
        for life in self.cluster.active:
            run, last_seat = life.run, before[life.run.id]
            self.seatings[run.id] += run.last_seat - last_seat
            for number in (number for number in run.seats if number > last_seat):
                self.check_new_seat(life, run.seats[number])
            for number, seat in list(run.seats.items()):
                if seat.leaving and not self.random.randint(0, self.slowness):
                    self.end_trainer(run.id, number)
                elif not run.gang:
                    seat.held = False
            if run.are_enough(run.staying) and not run.gang:
                run.progress = Progress(frontier=run.progress.frontier + 1)
        places = [p.node for run in self.runs for s in run.all_seats.values() for p in s.places]
        assert len(places) == len(set(places)), "a worker is in two seats"

    def check_new_seat(self, life, seat):
        run, nodes = life.run, [self.cluster.nodes[place.node] for place in seat.places]
        assert len(by_machine(run, nodes)) == 1
        assert all(node.connected and node.takes_work and suits(node, run) for node in nodes)
        assert run.smallest_group <= len(nodes) <= run.largest_group
        assert run.workers_in(run.seats) <= run.most_workers + life.spares
        others = (s for each in self.runs for s in each.all_seats.values() if s is not seat)
        in_use = {(other.host, device) for other in others for device in other.devices if device}
        assert in_use.isdisjoint((node.host, node.device_id) for node in nodes), "a GPU is in use"

    def rest(self, seconds=60):
        """Until nothing is under way, and no seat has changed for longer than any wait."""
        seats, quiet = None, 0.0
        for _ in range(round(seconds / TICK)):
            self.tick()
            before, seats = (
                seats,
                [(run.last_seat, run.staying, len(run.seats)) for run in self.runs],
            )
            is_away = not all(node.connected for node in self.cluster.nodes.values())
            is_leaving = any(len(run.staying) < len(run.seats) for run in self.runs)
            quiet = 0 if before != seats or self.due or is_away or is_leaving else quiet + TICK
            if quiet > GATHER_SECONDS + 1:
                return
        pytest.fail("workers go on changing hands")

    # A random schedule.

    def inject(self, fault):
        choice, later = self.random.choice, self.random.uniform(0, 12)
        name = choice(
            [name for name, w in self.workers.items() if w[1] not in self.cut_off] or [""]
        )
        life = choice(self.cluster.active or [None])
        match fault:
            case "submit":
                self.submit_any()
            case "add_machine" if self.machines < 5:
                self.add_machine(self.random.randint(1, 6), choice(["cuda", "cuda", "cpu"]))
            case "restart":
                self.restart()
            case "kill" if name:
                self.after(later, self.start, *self.kill(name))
            case "kill_machine" if name:
                for each in self.on(self.workers[name][1]):
                    self.after(later + self.random.random(), self.start, *self.kill(each))
            case "drain" if name and (node := self.node(name)):
                node.drained = True
                self.after(later, setattr, node, "drained", False)
            case "cut" if name:
                self.cut_off.add(machine := self.workers[name][1])
                self.after(later, self.heal, machine)
            case "end" if life:
                life.enter(State.COMPLETED)
            case "scale" if life and not life.run.gang:
                spec = life.run.spec
                steering.scale(life, self.random.randint(spec.min_workers, spec.workers))
            case "fail" if life and life.run.seats:
                number = choice(list(life.run.seats))
                process = self.random.randrange(len(life.run.seats[number].places))
                self.end_trainer(life.run.id, number, Failure(message="boom"), process)
            case "spare" if life:
                life.concerns = Concerns(spares=1)
                self.after(later, setattr, life, "concerns", Concerns())
            case _:
                return
        self.fired[fault] += 1

    def on(self, machine):
        return [name for name, worker in self.workers.items() if worker[1] == machine]

    def heal(self, machine):
        self.cut_off.discard(machine)
        for name in self.on(machine):
            self.after(self.random.uniform(0, 1), self.reattach, name)

    def submit_any(self):
        choice, size = self.random.choice, self.random.choice([1, 1, 2, 2, 3, 4, "auto", "auto"])
        most = self.random.randint(1, 8 if size in (1, "auto") else 3)
        keys = {choice(["gpus_per_worker", "processes_per_worker"]): size, "workers": most}
        if size != "auto" and self.random.random() < 0.15:
            keys["torchrun"] = "train.py"
        else:
            keys["min_workers"] = choice([1, 1, min(2, most)])
        pool = Pool(sweep_id="s", trial=0, size=5) if self.random.random() < 0.2 else None
        self.submit(choice(["ada", "ada", "bo"]), pool, priority=choice([0, 0, 1]), **keys)


def check_at_rest(world):
    """No run that wants more could have it from the workers that are idle."""
    work = world.cluster.work()
    idle = [node for node in world.cluster.nodes.values() if not work[node.id]]
    pooled = sum(run.processes_in(run.seats) for run in world.runs if run.pool)
    assert pooled <= 5
    for life in world.cluster.active:
        run = life.run
        assert run.workers_in(run.seats) <= run.most_workers
        assert run.are_enough(run.seats) or run.reason
        if (
            run.pool
            or life.suspensions.suspended
            or run.processes_in(run.seats) == run.most_processes
        ):
            continue
        able = [node for node in idle if suits(node, run)]
        if run.workers_in(run.seats) < run.most_workers:
            lack = max(run.spec.min_workers - run.workers_in(run.seats), 1)
            assert usable(run, able) < lack * run.smallest_group
        for seat in (s for s in run.seats.values() if len(s.places) < run.largest_group):
            offers = Counter(node.host for node in able)
            assert not offers[seat.host]
            assert max(offers.values(), default=0) <= len(seat.places)


def play(seed):
    draw = random.Random(seed)
    world = World(*(draw.randint(1, 8) for _ in range(draw.randint(1, 3))), seed=seed, slowness=2)
    try:
        for _ in range(2):
            world.submit_any()
            for _ in range(draw.randint(1, 8)):
                world.inject(draw.choice(FAULTS))
                world.wait(draw.choice([0, TICK, 3]))
            world.rest(200)
            check_at_rest(world)
    except BaseException as error:
        error.add_note(f"in play({seed})")
        raise
    return world


def test_no_worker_is_in_two_seats_and_a_steady_cluster_comes_to_rest_well_used():
    fired = sum((play(seed).fired for seed in (*range(60), 536)), Counter())
    assert min(fired[fault] for fault in FAULTS) >= 10, fired


def pairs(**keys):
    return {"gpus_per_worker": 2, **keys}


@pytest.mark.parametrize(
    ("machines", "runs", "groups"),
    [
        ([2, 3], [{"gpus_per_worker": "auto", "workers": 8}], [[2, 3]]),
        ([2, 8], [{"gpus_per_worker": "auto", "workers": 4}], [[4]]),
        ([4, 3, 3], [{"gpus_per_worker": 4, "workers": 2}], [[3, 4]]),
        ([3, 3], [{"gpus_per_worker": 4}], [[]]),
        ([4, 4], [{"gpus_per_worker": 4, "workers": 2}] * 2, [[4], [4]]),
        ([4, 4], [{"workers": 8}, {"gpus_per_worker": 4}], [[1, 1, 1, 1], [4]]),
        ([4, 4], [pairs(), pairs(), {"gpus_per_worker": 4}], [[2], [2], [4]]),
        ([4], [{"gpus_per_worker": 4}, {"workers": 1}], [[3], [1]]),
        ([4], [pairs(workers=2), {"gpus_per_worker": 4, "priority": 1}], [[], [4]]),
        ([4], [pairs(workers=2, min_workers=2), {"workers": 2}], [[1, 1], [1, 1]]),
    ],
)
def test_each_run_comes_to_have_the_groups_that_it_should(machines, runs, groups):
    world, names = World(*machines), []
    for keys in runs:
        names.append(world.submit(**keys))
        world.rest()
    assert [sorted(size for _, size in world.groups(name)) for name in names] == groups


def test_a_run_that_no_machine_is_large_enough_for_says_so():
    world = World(3, 2)
    world.submit(gpus_per_worker=4)
    world.rest()
    assert world.runs[0].reason == (
        "waiting for workers with a GPU, 4 to a machine: it needs 4 and the cluster has 5, "
        "but its machines or containers have 3 and 2"
    )


def test_workers_that_attach_one_by_one_are_seated_once():
    world = World()
    run = world.submit(gpus_per_worker="auto", workers=16)
    for index in range(8):
        world.start("m0", index)
        world.wait(1)
    world.rest()
    assert (world.groups(run), world.seatings[run]) == ([("m0", 8)], 1)


def test_a_newcomer_disturbs_only_the_group_whose_workers_it_gets():
    world = World(4, 4, 4, 4)
    small, large = world.submit(gpus_per_worker=4), world.submit(gpus_per_worker="auto", workers=12)
    world.rest()
    for keys, held in (({"workers": 4}, [4, 4]), ({"gpus_per_worker": 4}, [4])):
        world.submit(**keys)
        world.rest()
        assert [size for _, size in world.groups(large)] == held
    assert (world.seatings[small], world.seatings[large]) == (1, 3)


def test_a_restarted_coordinator_leaves_every_group_as_it_is():
    world = World(4, 3, 2)
    world.submit(gpus_per_worker=4), world.submit(gpus_per_worker="auto", workers=8)
    world.rest()
    before = world.seatings.copy()
    world.restart()
    world.rest()
    assert world.seatings == before


def test_a_short_group_moves_to_a_machine_where_it_is_whole():
    world = World(4)
    run = world.submit(gpus_per_worker=4)
    world.rest()
    world.kill("m0-2")
    world.rest()
    assert world.groups(run) == [("m0", 3)]
    world.add_machine(4)
    world.rest()
    assert world.groups(run) == [("m1", 4)]


def test_a_group_goes_on_without_a_suspended_companion():
    world = World(3)
    run = world.submit(gpus_per_worker=3)
    life = world.cluster.runs[run]
    while not life.suspensions.suspended:
        world.rest()
        ((number, seat),) = life.run.seats.items()
        process = [place.name for place in seat.places].index("m0-1")
        world.end_trainer(run, number, Failure(message="boom"), process)
    world.wait(2)
    assert [[p.name for p in seat.places] for seat in life.run.seats.values()] == [["m0-0", "m0-2"]]


def test_a_head_that_hangs_up_keeps_its_group_while_the_servers_hear_it():
    world = World(3)
    life = world.cluster.runs[world.submit(gpus_per_worker=3)]
    world.rest()
    life.concerns = Concerns(heard=[1])
    world.kill(life.run.seats[1].name)
    world.wait(10)
    assert (list(life.run.away), life.run.seats) == ([1], {})
    life.concerns = Concerns()
    world.rest()
    assert world.groups(life.run.id) == [("m0", 2)]
