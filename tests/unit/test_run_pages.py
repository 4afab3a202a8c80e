"""What the pages of runs and nodes show and offer, and what the commands say of the same."""

import re
import time
import zipfile

import pytest

import rainband
from rainband.job.reasons import Waiting
from rainband.records import Point
from rainband_coordinator.console import compare
from rainband_coordinator.decide import seating
from rainband_coordinator.decide.records import (
    Checkpoint,
    Failure,
    Intent,
    Origin,
    Place,
    Progress,
    Run,
    Seat,
    ShardPlace,
    ShardTotals,
    State,
)

ORIGIN = Origin(model_bytes=1, sha256="")
SHARD = ShardPlace(node="s0", name="server-0", address="")


def queued(name="queued", **keys):
    spec = rainband.RunSpec(**({} if "script" in keys else {"model": "model.py"}) | keys)
    return Run(id=name, name=name, spec_json=spec.to_submission(), submitted_at=0)


def begun(name="begun", own_optimizer=False, **keys):
    spec = queued(**keys).spec.with_defaults(own_optimizer, own_optimizer)
    if spec.mode.type == "synchronous":
        spec = spec.replace({"mode.optimizer_on": "workers"})
    return Run(id=name, name=name, spec_json=spec.to_json(), submitted_at=0, origin=ORIGIN)


def saved(steps):
    return Checkpoint(name="1-1" if steps else "", files=[], progress=Progress(steps=steps))


def text(html):
    return " ".join(re.sub("<.*?>", " ", html).split())


def buttons(html):
    return re.findall(r'<button[^>]* name="verb" value="(\w+)"', html)


@pytest.mark.parametrize(
    ("runs", "rows"),
    [
        ([queued(), begun()], {}),
        ([queued(), begun(own_optimizer=True)], {}),
        ([queued(script="a.py"), begun(script="a.py", batch_size=8, solver={"type": "sgd"})], {}),
        ([queued(), begun(solver={"lr": 0.5})], {"solver.lr": ["0.001 by default", "0.5"]}),
        ([queued(), begun(seed=1)], {"seed": ["0", "1"]}),
        (
            [begun(), begun(mode={"type": "elastic", "sync_freq": 1})],
            {"mode.type": ["synchronous", "elastic"]},
        ),
        ([begun(params={"a": None}), begun()], {"params.a": ["null", "not set"]}),
        (
            [begun(params={"net": {"wide": value, "deep": 3}}) for value in (1, True)],
            {"params.net.wide": ["1", "true"]},
        ),
    ],
)
def test_specs_differ_only_where_no_default_could_make_them_agree(runs, rows):
    found = compare.spec_differences(runs)
    assert {key: [cell.text for cell in cells] for key, cells in found.items()} == rows


def test_starting_weights_differ_by_their_content():
    runs = [begun(weights="run:other") for _ in range(3)]
    runs[0].digests = {"weights": "a" * 64}
    assert not compare.weights_differences(runs)
    runs[1].digests = {"weights": "b" * 64}
    [cells] = compare.weights_differences(runs).values()
    assert [cell.text for cell in cells] == ["a" * 8, "b" * 8, "not known"]


def add(stage, run, files=None, method=zipfile.ZIP_DEFLATED):
    stage.store(lambda database: database.runs.add(run, ""))
    path = stage.coordinator.folder.files(run).path("bundle")
    path.parent.mkdir(parents=True)
    if files:
        with zipfile.ZipFile(path, "w", method) as archive:
            for name, content in files.items():
                archive.writestr(name, content)


def test_code_is_compared_by_its_files_however_it_was_zipped(stage):
    add(stage, begun("one"), {"model.py": "1", "net.py": "2"})
    add(stage, begun("same"), {"net.py": "2", "model.py": "1"}, zipfile.ZIP_STORED)
    add(stage, begun("other"), {"model.py": "1", "net.py": "3", "<b>.py": ""})
    add(stage, begun("damaged"))
    assert "Their code is the same" in stage.page("/compare?run=one&run=same")
    html = stage.page("/compare?run=one&run=other")
    assert re.findall('scope="row">(.*?)<', html) == ["&lt;b&gt;.py", "net.py"]
    assert "is the same" not in html
    html = stage.page("/compare?run=one&run=damaged")
    assert ("code of damaged cannot be read" in html, 'id="code"' in html) == (True, False)


def test_a_comparison_shows_values_whole_and_outlasts_a_deleted_run(stage):
    for name in "xy":
        add(stage, begun("long-" * 12 + name, params={"data": "folder/" * 20 + name}))
    html = stage.page(f"/compare?run={'long-' * 12}x&run=gone&run={'long-' * 12}y")
    for name in "xy":
        assert f">{'long-' * 12}{name}<" in html
        assert f">{'folder/' * 20}{name}<" in html
    assert re.search("2 runs compared.*Left out.*gone", html)
    assert stage.request("/compare?run=gone").status == 404


@pytest.mark.parametrize(
    ("checkpoint", "shards", "is_offered"),
    [(None, [], False), (saved(0), [], False), (saved(0), [SHARD], True), (saved(40), [], True)],
)
def test_weights_are_offered_if_they_are_saved_or_can_be(stage, checkpoint, shards, is_offered):
    stage.run.saved, stage.run.shards = checkpoint, shards
    assert ("Download weights" in stage.page("/runs/abc")) == is_offered


def test_a_run_that_ended_early_says_so_in_place_of_a_percentage(stage, cli):
    assert "55%" in stage.page("/runs")
    stage.run.state, stage.run.progress.best_step = State.COMPLETED, 30
    assert "55%" not in stage.page("/runs")
    for shown in (stage.page("/runs"), cli("runs"), cli("show abc")):
        assert "ended early" in shown
    assert "Early stopping kept step 30" in text(stage.page("/runs/abc"))


def test_a_run_that_keeps_failing_is_marked_in_the_list(stage, cli):
    life = stage.coordinator.cluster.runs["abc"]
    assert "why-abc" not in stage.page("/runs")
    seating.seat(life, stage.coordinator.cluster.nodes["w1"])
    seating.trainer_ended(life, 1, Failure(message="OSError: <b>disk"), time.monotonic())
    assert "a trainer failed on worker-1: OSError: &lt;b&gt;disk" in stage.page("/runs")
    life.failed_at -= 100
    assert "why-abc" not in stage.page("/runs")
    stage.run.suspended = {"w1": Failure(message="OSError: disk", node="worker-1")}
    for shown in (stage.page("/runs"), cli("runs")):
        assert "worker-1 is suspended: OSError: disk" in shown


def test_a_run_that_waits_is_not_listed_as_running(stage):
    assert "admin running" in text(stage.page("/runs"))
    stage.run.reason = Waiting("waiting for workers")
    assert "admin waiting" in text(stage.page("/runs"))


def test_a_live_run_shows_its_present_speed_beside_its_mean(stage, cli):
    def train(database):
        for step in range(1, 201):
            values = {"samples": 100 * step, "seconds": step + 3 * max(step - 100, 0)}
            database.history.add_point("abc", Point("train", step, values))

    stage.store(train)
    stage.run.progress = Progress(steps=200, total_steps=900, samples=20_000, seconds=500)
    assert "Samples per second 25 mean 40" in text(stage.page("/runs/abc"))
    assert "40 a second on average" in cli("show abc")
    stage.run.reason = Waiting("waiting for workers")
    assert "Samples per second 0 mean 40" in text(stage.page("/runs/abc"))
    stage.run.state = State.PAUSED
    assert "Samples per second 40 mean" in text(stage.page("/runs/abc"))


@pytest.mark.parametrize(
    ("seat", "changes", "doing"),
    [
        ({}, {}, "training"),
        ({}, {"reason": "waiting for workers", "shards": []}, "waiting in"),
        ({}, {"intent": Intent.PAUSE}, "saving"),
        ({"held": True}, {}, "preparing for"),
        ({"leaving": True}, {}, "leaving"),
    ],
)
def test_a_worker_is_said_to_train_only_while_it_does(stage, cli, seat, changes, doing):
    seats = {1: Seat(node="w0", name="worker-0", **seat)}
    for field, value in ({"seats": seats, "origin": ORIGIN, "shards": [SHARD]} | changes).items():
        setattr(stage.run, field, value)
    assert re.findall(r'<div> ([\w ]+) <a href="/runs/abc">', stage.page("/nodes")) == [doing]
    assert ("(waiting)" in cli("nodes")) == ("reason" in changes)


@pytest.mark.parametrize(
    ("size", "held", "figure", "bound"),
    [(2, 1, "Groups of 2", "3 groups of 2"), ("auto", 2, "Processes", "3 processes")],
)
def test_groups_are_shown_and_counted_as_workers_counts(stage, cli, size, held, figure, bound):
    stage.run.spec_json = queued(workers=3, gpus_per_worker=size).spec_json
    vars(stage.run).pop("spec", None)
    companions = [Place(node="w1", name="worker-1")]
    stage.run.seats = {1: Seat(node="w0", name="worker-0", companions=companions)}
    assert stage.info().groups == (("worker-0", "worker-1"),)
    assert f" {held}/3 " in cli("runs")
    assert f"worker-0 + worker-1 (at most {bound})" in cli("show abc")
    assert re.search(r"worker-1 .* GB +worker-0 ", cli("nodes"))
    assert f"{figure} {held} of 3" in text(stage.page("/runs/abc"))
    assert f"{held} of 3" in text(stage.page("/runs"))
    assert text(stage.page("/nodes")).count("in the group of worker-0") == 2


def test_nodes_name_their_machine_and_what_they_run_on(stage, cli):
    assert not re.search(" machine  |>Machine<", cli("nodes") + stage.page("/nodes"))
    node = stage.coordinator.cluster.nodes["w1"]
    node.machine, node.python, node.torch = "<i>attic", "3.12.1", "2.9.0"
    assert re.search(r"3\.12\.1 +2\.9\.0 +<i>attic", cli("nodes"))
    assert f"&lt;i&gt;attic {node.version} 3.12.1 2.9.0" in text(stage.page("/nodes"))


def test_a_run_shows_its_links_as_the_command_does(stage, cli):
    near = {"batches": 1, "compute_seconds": 4.0}
    far = near | {"sent_bytes": 2_500_000, "sending_seconds": 1.0}
    workers = [("near", near), ("far", far)]
    stage.run.stats = {"1/0": ShardTotals(server="s", totals={}, staleness={}, workers=workers)}
    assert "Link rate Link busy far 20.0 Mbit/s 25% Log" in text(stage.page("/runs/abc"))
    assert re.search("20.0 Mbit/s +25%", cli("stats abc"))


@pytest.mark.parametrize(
    ("verb", "seen"),
    [("pause", "running"), ("resume", "paused"), ("stop", "paused"), ("delete", "stopped")],
)
def test_pressing_a_button_twice_is_not_refused(stage, verb, seen):
    stage.run.state = State(seen)
    assert f'name="seen" value="{seen}"' in stage.page("/runs/abc")
    presses = [stage.request("/runs/abc", {"verb": verb, "seen": seen}) for _ in range(2)]
    assert [response.status for response in presses] == [303, 303]


def test_a_button_on_a_stale_page_is_refused_if_the_run_has_gone_another_way(stage):
    stage.run.state = State.STOPPED
    assert stage.request("/runs/abc", {"verb": "resume", "seen": "paused"}).status == 409


def test_only_those_who_may_steer_or_drain_are_offered_it(stage):
    stage.run.owner = "ada"
    tokens = {"admin": "token"} | {name: stage.add_user(name) for name in ("ada", "bo")}
    for name, token in tokens.items():
        html = stage.page("/runs/abc", token)
        assert buttons(html) == ([] if name == "bo" else ["scale", "pause", "stop"])
        assert re.search(f"{name} Sign out .* submitted by ada", text(html))
        assert 'href="/new?run=abc">Run again' in html
        assert ">ada</td>" in stage.page("/runs", token)
        assert buttons(stage.page("/nodes", token)) == ["drain"] * 2 * (name == "admin")
