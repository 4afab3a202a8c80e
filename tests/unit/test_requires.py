"""Only workers that have a run's packages are seated for it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rainband.job.requirements import unmet
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.records import Node
from rainband_coordinator.decide.scheduler import share_workers, suits
from tests.unit.test_cluster import make_run
from tests.unit.test_sharing import settle


def make_nodes(*packages):
    return {
        f"w{n}": Node(f"w{n}", f"w{n}", True, python="3.12.1", packages=own)
        for n, own in enumerate(packages)
    }


def holdings(lives):
    return [sorted(seat.node for seat in life.run.seats.values()) for life in lives]


@pytest.mark.parametrize(
    ("text", "is_met"),
    [
        ("Scikit_Learn>=1.4", True),
        ("scikit-learn[docs]<1.4", False),
        ("torch==2.7.0", True),
        ("early>=1", True),
        ("odd", True),
        ("odd>=1", False),
        ("absent @ https://example.test/absent.zip", False),
        ("absent; python_version < '3.12'", True),
        ("absent; python_version >= '3.12' and sys_platform == 'linux'", False),
        ("absent; os_name ~= 'nonsense'", False),
        ("python>=3.12", True),
        ("python<3.12", False),
    ],
)
def test_a_requirement_is_read_as_pip_reads_it(text, is_met):
    packages = {"scikit-learn": "1.5", "torch": "2.7.0+cpu", "early": "2.0rc1", "odd": "latest"}
    assert (not unmet([text], packages, "3.12.1")) == is_met


def test_the_reason_names_the_workers_and_what_they_lack():
    nodes = make_nodes({"peft": "0.10"}, {"peft": "0.9"}, {}, {})
    lives = [Lifecycle(make_run(requires="peft>=0.10", workers=2, min_workers=2))]
    settle(lives, nodes)
    assert lives[0].run.reason == (
        "waiting for workers: it needs 2 and the cluster has 4, "
        "but w1 lacks peft>=0.10 (found 0.9) and w2 and w3 lack peft>=0.10"
    )


@pytest.mark.parametrize("priority", [0, 1])
def test_a_run_that_can_work_anywhere_makes_way(priority):
    nodes, lives = make_nodes({"peft": "1"}, {}), [Lifecycle(make_run("any", priority=priority))]
    settle(lives, nodes)
    assert holdings(lives) == [["w0"]]
    lives.append(Lifecycle(make_run("picky", requires="peft")))
    settle(lives, nodes)
    assert holdings(lives) == [["w1"], ["w0"]]


NAMES = st.sets(st.sampled_from("abc"))
WANTS = st.tuples(st.integers(1, 3), st.integers(0, 2), st.integers(0, 1), NAMES, st.booleans())


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.tuples(NAMES, st.booleans()), max_size=7), st.lists(WANTS | st.none(), max_size=7)
)
def test_as_runs_come_and_go_the_seating_settles_and_gives_each_its_share(workers, arrivals):
    nodes, lives = make_nodes(*(dict.fromkeys(names, "1") for names, _ in workers)), []
    for node, (_, has_gpu) in zip(nodes.values(), workers, strict=True):
        node.device = "cuda:0" if has_gpu else "cpu"
    for number, wants in enumerate(arrivals):
        if wants is None:
            del lives[:1]
        else:
            least, more, priority, names, gpu = wants
            keys = {"priority": priority, "requires": sorted(names), "gpus_per_worker": int(gpu)}
            lives.append(
                Lifecycle(make_run(str(number), workers=least + more, min_workers=least, **keys))
            )
        settle(lives, nodes)
        runs = [life.run for life in lives]
        assert all(suits(nodes[seat.node], run) for run in runs for seat in run.seats.values())
        options = {run.id: tuple(key for key in nodes if suits(nodes[key], run)) for run in runs}
        shares = share_workers(runs, len(nodes), len(nodes), options)
        assert all(len(run.seats) >= shares[run.id] for run in runs)
