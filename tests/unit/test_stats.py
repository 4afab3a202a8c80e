import pytest

from rainband import RunSpec
from rainband.stats import RunStats, ServerStats, WorkerStats, bottleneck


@pytest.mark.parametrize(
    ("seconds", "server", "spec", "expected"),
    [
        ({"waiting": 1}, {}, {}, "compute for 80% of their time; to go faster, raise workers"),
        ({"data": 6}, {}, {}, "60% of their time loading data; raise loader_workers"),
        ({"network": 4}, {"bytes_in": 10**9}, {}, "on the network; set compression to int8"),
        ({"network": 4}, {"bytes_in": 10**9}, {"compression": "int8"}, "network; raise shards"),
        ({"network": 4}, {}, {"mode": "elastic"}, "on round trips; raise mode.sync_freq"),
        ({"encoding": 4}, {}, {"compression": "topk"}, "set compression to none"),
        ({"waiting": 4}, {"applying_seconds": 3}, {}, "waiting for updates; raise shards"),
        ({"waiting": 4}, {"applying_seconds": 1}, {}, "for each other; use mode downpour"),
    ],
)
def test_the_bottleneck_names_the_setting_that_relieves_it(seconds, server, spec, expected):
    worker = WorkerStats(
        "w", 10, compute_seconds=4, **{f"{k}_seconds": v for k, v in seconds.items()}
    )
    stats = RunStats((worker, worker), (ServerStats("s", **server),))
    assert expected in bottleneck(stats, RunSpec(model="model.py", **spec).to_dict())
