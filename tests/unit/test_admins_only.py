"""A worker that cannot confine users' code is given only admins' runs."""

import pytest

from rainband_coordinator.decide.lifecycle import Lifecycle
from tests.unit.test_cluster import make_run
from tests.unit.test_requires import holdings
from tests.unit.test_sharing import make_nodes, settle


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("old", ["w0", "w1"])
def test_an_admins_run_makes_way_for_one_that_needs_the_other_worker(old, workers):
    nodes, lives = make_nodes(2), [Lifecycle(make_run("admins", workers=workers))]
    nodes[old].admins_only = lives[0].run.is_trusted = True
    settle(lives, nodes)
    assert holdings(lives) == [["w0", "w1"][:workers]]
    lives.append(Lifecycle(make_run("adas", workers=2).model_copy(update={"owner": "ada"})))
    settle(lives, nodes)
    assert holdings(lives) == [[old], list(nodes.keys() - {old})]
