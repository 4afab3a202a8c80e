"""A cluster of the first release becomes today's, one service at a time, under a run."""

from contextlib import closing

import pytest

from rainband.job.release import VERSION, spec_for
from tests.compat.mixed import FIRST, OLD_MODES, MixedCluster, assert_counted, command, counting
from tests.support.waiting import wait_for

SERVERS, WORKERS = ["server-0", "server-1"], ["worker-0", "worker-1"]
LONG, SLOW = pytest.mark.long, pytest.mark.slow


@pytest.mark.parametrize(
    ("mode", "order"),
    [
        pytest.param("synchronous", SERVERS + WORKERS, marks=LONG, id="synchronous"),
        pytest.param("synchronous", WORKERS + SERVERS, marks=SLOW, id="workers-first"),
        *(
            pytest.param(mode, SERVERS + WORKERS, marks=SLOW, id=mode)
            for mode in ("downpour", "elastic", "averaging")
        ),
    ],
)
def test_a_run_goes_on_while_each_service_is_replaced_in_turn(old_code, tmp_path, mode, order):
    with closing(MixedCluster(tmp_path, old_code)) as cluster:
        cluster.start("coordinator", *SERVERS, *WORKERS, old=True)
        spec = {"min_workers": 1, "shards": 2, "checkpoint": {"interval": 100}}
        trial = counting(cluster, tmp_path / "run", OLD_MODES[mode], 500, 0.4, **spec)
        (tmp_path / "spec.json").write_text(spec_for(0, trial.spec.to_json()))
        cluster.await_whole()
        run_id = command(cluster.old_variables, "submit", tmp_path / "spec.json").strip()
        run = trial.start(cluster.client.run(run_id)).run

        def trains_on_both_workers():
            wait_for(lambda: not (info := run.info()).reason and sorted(info.workers) == WORKERS)
            seen, steps = len(trial.visits()), run.info().steps
            wait_for(lambda: len({visit.pid for visit in trial.visits()[seen:]}) == 2)
            wait_for(lambda: run.info().steps > steps + 1)

        trains_on_both_workers()
        expected = dict.fromkeys([*SERVERS, *WORKERS], FIRST)
        for name in ("coordinator", *order):
            cluster.replace(name)
            expected |= {name: VERSION} if name in expected else {}
            assert cluster.versions() == expected
            trains_on_both_workers()
        (trial.folder / "hurry").touch()
        assert_counted(trial)
        assert not trial.told("notice", "lost")
        assert not cluster.dead()
