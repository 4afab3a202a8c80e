import json
import re

import pytest

from rainband import RunSpec
from rainband.cli import flags
from rainband.cli.stats import stats as show_stats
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
        ({"waiting": 4}, {}, {"gpus_per_worker": 2}, "for each other; use mode diloco"),
    ],
)
def test_the_bottleneck_names_the_setting_that_relieves_it(seconds, server, spec, expected):
    worker = WorkerStats(
        "w", 10, compute_seconds=4, **{f"{k}_seconds": v for k, v in seconds.items()}
    )
    stats = RunStats((worker, worker), (ServerStats("s", **server),))
    assert expected in bottleneck(stats, RunSpec(model="model.py", **spec).to_dict())


@pytest.mark.parametrize(
    ("sending", "spec", "expected"),
    [
        (8, {}, "on the network; set compression to int8"),
        (20, {}, "on links of 20 Mbit/s; use mode diloco, with compression int8."),
        (8, {"mode": "averaging", "compression": "int8"}, "of 50 Mbit/s; use mode diloco."),
        (8, {"mode": "diloco", "compression": "int8"}, "of 50 Mbit/s; raise mode.sync_freq"),
    ],
)
def test_a_link_too_slow_for_the_mode_names_another(sending, spec, expected):
    times = {"compute_seconds": 4, "network_seconds": sending, "sending_seconds": sending}
    worker = WorkerStats("w", 10, sent_bytes=50_000_000, **times)
    stats = RunStats((worker,), (ServerStats("s", bytes_in=50_000_000),))
    assert expected in bottleneck(stats, RunSpec(model="model.py", **spec).to_dict())


def test_the_command_shows_each_links_rate_and_how_busy_it_was(tmp_path, capsys):
    workers = [
        {"name": "far", "compute_seconds": 8, "sent_bytes": 25_000_000, "sending_seconds": 2},
        {"name": "stored before links were timed", "compute_seconds": 8},
    ]
    servers = [{"name": "server", "bytes_in": 25_000_000, "receiving_seconds": 1.5}]
    stats = {"workers": workers, "servers": servers, "mean_staleness": 0, "max_staleness": 0}
    summary = {"stats": stats, "spec": RunSpec(model="model.py").to_dict()}
    (tmp_path / "summary.json").write_text(json.dumps(summary))

    show_stats(str(tmp_path), cluster=flags.Cluster())

    rows = [re.split(r"  +", line) for line in capsys.readouterr().out.splitlines()]
    assert [row[-2:] for row in rows[:3]] == [
        ["link rate", "link busy"],
        ["100.0 Mbit/s", "25%"],
        ["-", "-"],
    ]
    server = dict(zip(rows[4], rows[5], strict=True))
    assert (server["receiving"], server["received"]) == ("1.5 s", "25.0 MB")


@pytest.mark.parametrize(("total", "sending", "busy"), [(0, 0, 0), (4, 1, 0.25), (1, 2, 1)])
def test_a_link_is_busy_for_at_most_all_of_the_time(total, sending, busy):
    assert WorkerStats("w", compute_seconds=total, sending_seconds=sending).link_busy == busy
