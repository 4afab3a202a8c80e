"""Prometheus metrics, probes and TensorBoard files, from real services."""

import subprocess
import sys
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import rainband
from tests.support.by_hand import Services
from tests.support.commands import write_model
from tests.support.pages import page
from tests.support.waiting import wait_for

WATCHED = {"RAINBAND_METRICS": "127.0.0.1:0", "RAINBAND_HEALTH": "127.0.0.1:0"}


def scrape(service):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    text = opener.open(f"http://{service.address_for('serving metrics')}/metrics").read().decode()
    assert "private" not in text
    families = list(text_string_to_metric_families(text))
    assert all(f"`{f.name}" in page("docs/monitoring.md") for f in families if "rainband" in f.name)
    return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}


def is_ready(service):
    variables = {"RAINBAND_HEALTH": service.address_for("answering probes")}
    command = [sys.executable, "-m", "rainband.probe"]
    return subprocess.run(command, env=variables, capture_output=True).returncode == 0


@pytest.mark.long
def test_each_service_can_be_watched_without_the_token(tmp_path):
    with Services(tmp_path, RAINBAND_TOKEN="secret", **WATCHED) as services:
        coordinator = services.coordinator("--tensorboard", "board")
        attach = "--coordinator", coordinator.address
        server, *workers = (services.start(name, *attach) for name in ("ps", "worker", "worker"))
        with rainband.Client(coordinator.address, token="secret") as client:
            model, keys = write_model(tmp_path), {"epochs": 10**6, "batch_size": 8}
            run = client.submit(
                model, name="private", workers=2, min_workers=2, transport="grpc", **keys
            )
            client.submit(model, workers=5, min_workers=5)
            steps = wait_for(lambda: (info := run.info()).eval and info.steps)

            seen = scrape(coordinator)
            assert seen["rainband_runs", "queued"] == seen["rainband_runs", "running"] == 1
            assert seen["rainband_workers_wanted",] == 7
            assert seen["rainband_nodes", "worker", "busy"] == 2
            assert seen["rainband_run_samples", run.id] >= 16 * steps
            seen = scrape(server)
            pushes = seen["rainband_ps_staleness_count", run.id]
            assert seen["rainband_ps_staleness_bucket", "0", run.id] == pushes >= 2 * steps
            for total in ("received_bytes", "sent_bytes"):
                assert seen[f"rainband_ps_{total}_total", run.id] >= 40 * steps
            assert seen["rainband_ps_barrier_wait_seconds_total", run.id] > 0
            assert scrape(workers[0])["rainband_worker_busy",] == 1
            assert all(map(is_ready, (coordinator, server, workers[0])))

            run.stop()
            run.wait(60)
            points = run.metrics()
        coordinator.process.kill()
        wait_for(lambda: not is_ready(workers[0]))

    [folder] = (tmp_path / "board").iterdir()
    board = EventAccumulator(str(folder), tensor_size_guidance={"scalars": 0}).Reload()
    for kind, name in (("train", "loss"), ("eval", "accuracy")):
        events = board.Tensors(f"{kind}/{name}")
        drawn = {event.step: event.tensor_proto.float_val[0] for event in events}
        stored = {point.step: point.values[name] for point in points if point.kind == kind}
        assert [event.step for event in events] == list(stored)
        assert max(abs(drawn[step] - stored[step]) for step in stored) < 1e-3
