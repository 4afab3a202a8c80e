"""Today's services open the state folder that a release left, and finish what is in it."""

from functools import partial

import pytest
from safetensors.torch import load_file

from tests.compat import outputs, surface
from tests.compat.comparing import assert_close, assert_keeps, assert_same_bits
from tests.compat.recorded import read_lines, unpack
from tests.compat.reopened import TOKEN, Reopened
from tests.support.web import request

STEPS, SAMPLES = 16, 128

COPIED = "total"
"""A buffer that the first release averaged, and of which a new run takes one worker's copy."""


@pytest.fixture(scope="module")
def folder(release, tmp_path_factory):
    return unpack(release / "state.zip", tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def cluster(folder):
    """Its report is in `folder/today`, from before any node could change anything."""
    with Reopened(folder) as cluster:
        cluster.report(folder / "today")
        cluster.start_nodes()
        yield cluster


def test_listings_logs_metrics_and_exports_are_what_the_release_gave(cluster, folder):
    reported = folder / "reported"
    files = [path.relative_to(reported) for path in reported.rglob("*") if path.is_file()]
    assert {"answers.json", "model.safetensors", "trials.csv"} <= {file.name for file in files}
    for file in files:
        released, today = reported / file, folder / "today" / file
        if file.suffix == ".safetensors":
            assert_same_bits(released, load_file(today))
        elif file.suffix == ".txt":
            assert today.read_text() == released.read_text()
        else:
            assert_keeps(outputs.read(released), outputs.read(today), str(file))


def test_no_field_or_metric_that_a_cluster_gives_has_gone(cluster, folder, release):
    today = outputs.describe(cluster, folder / "today")
    assert surface.breaks(read_lines(release / "outputs.txt"), today) == []


def test_the_console_shows_everything_in_it(cluster):
    client, link = cluster.client, cluster.console_link()
    pages = {f"/runs/{run.id}": run.name for run in client.runs()}
    pages |= {"/sweeps/search": "solver.lr", "/model?name=exact": "completed"}
    for path, text in pages.items():
        response = request(link, path, Authorization=f"Bearer {TOKEN}")
        assert (response.status, text in response.content.decode()) == (200, True), path


def finish_paused(cluster, folder, name):
    """Gives the run, once it has done every step once, kept its history and left out no field."""
    if not (folder / "finished" / name).exists():
        pytest.skip(f"this release could not make the run {name}")
    run = cluster.client.run(name)
    assert run.last_seen.state == "paused"
    assert 0 < run.last_seen.steps < STEPS
    history = run.metrics()
    run = cluster.finish(name)
    info, points = run.last_seen, run.metrics()
    assert (info.steps, info.samples, info.skipped) == (STEPS, SAMPLES, 0)
    assert [point.step for point in points if point.kind == "train"] == [*range(1, STEPS + 1)]
    # A run that had lost its checkpoint would start again, and could end just the same.
    assert [point for point in history if point not in points] == []
    assert not [event.text for event in run.logs() if "damaged" in event.text]
    exported = run.export(folder / "exported" / name).parent
    assert outputs.exported_fields(folder / "finished" / name) <= outputs.exported_fields(exported)
    return run


def test_a_deterministic_run_ends_with_the_bits_that_the_release_got(cluster, folder):
    weights = finish_paused(cluster, folder, "synchronous").state_dict()
    assert set(weights["counts"].tolist()) == {2 / 8}  # twice, among a step's 8 samples
    assert_same_bits(folder / "finished/synchronous/model.safetensors", weights)


def test_a_downpour_run_goes_on_with_the_state_of_adam(cluster, folder):
    weights = finish_paused(cluster, folder, "downpour").state_dict()
    assert set(weights["counts"].tolist()) == {2 / 4}  # twice, among a batch's 4 samples
    assert_close(folder / "finished/downpour/model.safetensors", weights)


@pytest.mark.parametrize("mode", ["elastic", "averaging"])
def test_a_run_of_replicas_ends_where_the_release_did(cluster, folder, mode):
    weights = finish_paused(cluster, folder, mode).state_dict()
    assert_close(folder / f"finished/{mode}/model.safetensors", weights)


@pytest.mark.parametrize("name", ["diloco", "diloco-fragments"])
def test_a_diloco_run_goes_on_with_its_outer_momentum(cluster, folder, name):
    """With one fragment, the result does not depend on how the weights are cut. With two, it
    depends on which weights each fragment has."""
    weights = finish_paused(cluster, folder, name).state_dict()
    assert_close(folder / f"finished/{name}/model.safetensors", weights)


def test_a_script_goes_on_with_all_that_it_kept_and_its_files(cluster, folder):
    weights = finish_paused(cluster, folder, "script").state_dict()
    assert set(weights["counts"].tolist()) == {2 / 8}
    assert_same_bits(folder / "finished/script/model.safetensors", weights)
    steps = (folder / "exported/script/files/steps.txt").read_text().split()
    assert steps == [str(step) for step in range(1, STEPS + 1)]


def test_early_stopping_returns_to_the_best_weights_from_before_the_pause(cluster, folder):
    run = finish_paused(cluster, folder, "early-stopping")
    assert run.last_seen.best_step == 2
    assert_same_bits(folder / "finished/early-stopping/model.safetensors", run.state_dict())


def test_a_sweep_finishes_its_trials_and_can_run_an_old_one_again(cluster, folder):
    info = cluster.finish_sweep("search")
    assert [trial.state for trial in info.trials] == ["completed"] * 4
    sweep = cluster.client.find_sweep("search")
    sweep.restart(1)
    again = sweep.wait(timeout=90)
    assert (again.state, again.best.values) == ("completed", {"solver.lr": 0.0625})
    assert len({trial.run_id for trial in (*info.trials, *again.trials)}) == 5
    for trial in again.trials:
        weights = cluster.client.run(trial.run_id).state_dict()
        assert_same_bits(
            folder / f"finished/search-{trial.number}/model.safetensors", weights, but=COPIED
        )


def test_a_registered_model_trains_from_its_stored_code_spec_and_weights(cluster, folder):
    cluster.client.submit("exact", name="again")
    weights = cluster.finish("again").state_dict()
    assert_same_bits(folder / "reported/runs/completed/model.safetensors", weights, but=COPIED)


def test_the_shortcuts_of_the_sdk_still_reach_their_keys(cluster):
    keys = {"mode": "elastic", "alpha": 0.5, "sync_freq": 3, "lr": 0.125}
    run = cluster.client.submit("exact", max_steps=1, **keys)
    spec = cluster.finish(run.name).last_seen.spec
    mode, solver = spec["mode"], spec["solver"]
    assert (mode["type"], mode["alpha"], mode["sync_freq"], solver["lr"]) == (*keys.values(),)


def test_each_of_its_runs_can_be_run_again(cluster):
    send = partial(request, cluster.console_link(), Authorization=f"Bearer {TOKEN}")
    for run in cluster.client.runs():
        path = f"/new?run={run.id}"
        assert send(path).status == 200
        started = send(path, {"workers": "9", "other": "min_workers=9"})  # so it only waits
        assert started.status == 303, run.name
        cluster.client.run(started.headers["Location"].removeprefix("/runs/")).stop()
