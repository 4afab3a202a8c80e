"""Scripts for torchrun on workers of several processes, each of which is a node."""

from contextlib import closing

import pytest

from tests.chaos.rig import Rig
from tests.support.waiting import wait_for
from tests.torchrun.support import (
    assert_same_weights,
    ended,
    returned,
    submit,
    told,
    under_torchrun,
)

pytestmark = pytest.mark.long
NODES_OF_TWO = {"processes_per_worker": 2}


@pytest.fixture(scope="module")
def rig():
    with closing(Rig(workers=[f"worker-{n}" for n in range(4)], servers=["server-0"])) as rig:
        yield rig


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return under_torchrun("recurrent.py", 4, tmp_path_factory.mktemp("torchrun")) / "weights0.pt"


def test_every_collective(rig):
    ended(run := submit(rig.client, "collectives.py", 2, max_restarts=0, **NODES_OF_TWO))
    lines = sorted(line for line in told(run, "output") if "as expected" in line)
    assert [line.split()[0] for line in lines] == [f"[rank{rank}]" for rank in range(4)]


@pytest.mark.parametrize(("nodes", "size"), [(2, 2), (1, 4)])
def test_a_ddp_script_resumes_and_gets_torchruns_weights(rig, theirs, tmp_path, nodes, size):
    (gate := tmp_path / "gate").write_text("15")
    keys = {"processes_per_worker": size, "collect_stats": True}
    run = submit(rig.client, "recurrent.py", nodes, "--gate", gate, **keys)
    wait_for(lambda: (returned(run, tmp_path) / "snapshot/rank3.pt").exists())
    head = run.info().ranks[0]
    rig.family(head)[-1].kill()
    wait_for(lambda: any("resuming at step 10" in line for line in told(run, "output")))
    (tmp_path / "open").write_text("99")
    (tmp_path / "open").replace(gate)
    info = ended(run)
    assert_same_weights(returned(run, tmp_path) / "weights3.pt", theirs)
    assert any(f"rank {size - 1}: the script died" in text for text in told(run, "notice"))
    assert bool(sum(server.bytes_in for server in info.stats.servers)) == (nodes > 1)


def test_only_what_leaves_a_node_is_compressed(rig, tmp_path):
    script = "recurrent.py", 2, "--steps", 12
    plain = ended(submit(rig.client, *script, **NODES_OF_TWO))
    run = submit(rig.client, *script, compression="int8", **NODES_OF_TWO)
    assert plain.loss != ended(run).loss == pytest.approx(plain.loss, abs=0.002)
    files = returned(run, tmp_path)
    assert_same_weights(files / "weights0.pt", files / "weights3.pt", tolerance=0)


@pytest.mark.parametrize(
    ("scene", "words"), [("different_sizes", "different collectives"), ("one_ends_early", "ended")]
)
def test_ranks_of_one_node_that_disagree_do_not_hang(rig, scene, words):
    run = submit(rig.client, "scenes.py", 2, scene, max_restarts=0, **NODES_OF_TWO)
    assert words in ended(run, "failed").failure.message
