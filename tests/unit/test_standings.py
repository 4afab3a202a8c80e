"""How a sweep's trials are scored, ranked and explained, and what stopping one does."""

import csv
import io
import math

import pytest

from rainband.errors import StateError
from rainband.reports import sweep_report
from rainband.rpc import decode
from rainband.spec.sweep import SweepSpec
from rainband_coordinator.decide import generations, steering
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.records import (
    Checkpoint,
    DataGroup,
    DataView,
    Pool,
    Progress,
    State,
)
from rainband_coordinator.decide.standings import Standings
from rainband_coordinator.decide.stopped_trials import EVALUATION_WAIT_SECONDS
from rainband_coordinator.decide.trials import Sweep, Trial
from rainband_coordinator.serve.sweep_service import encode_sweep, encode_trial
from rainband_coordinator.store.database.loading import infer_eval_data
from rainband_coordinator.sweeps.choices import why_unstarted
from tests.unit.test_cluster import make_run, start
from tests.unit.test_sharing import make_nodes, settle

PERIODIC = Progress(steps=7, eval={"loss": 0.52}, eval_step=5)
FINAL = Progress(steps=7, eval={"loss": 0.4})


def trial(state, has_eval_data=True, deleted=False, **progress):
    progress = Progress(**{"steps": 7} | progress)
    keys = {"has_eval_data": has_eval_data, "deleted": deleted, "progress": progress}
    return Trial(number=0, state=state, **keys)


def rank(*trials, stopped=False, **settings):
    for number, each in enumerate(trials, 1):
        each.number, each.run_id, each.run_name = number, f"id{number}", f"s-{number}"
    spec = SweepSpec.from_dict({"model": "-", "sweep": {"space": {"params.v": [1]}} | settings})
    sweep = Sweep(id="s", name="s", spec_json=spec.to_json(), submitted_at=0, stopped=stopped)
    return Standings.rank(sweep, list(trials))


def seen(standings):
    """As the SDK gives it."""
    sweep = encode_sweep(standings)
    return decode.sweep_info(sweep, (encode_trial(t, sweep.metric) for t in standings.trials))


def rows(info):
    text = sweep_report.trials_csv(info).decode("utf-8-sig")
    return list(csv.DictReader(io.StringIO(text, newline="")))


@pytest.mark.parametrize("has_eval_data", [False, None], ids=["today", "first release"])
def test_without_eval_data_every_trial_is_scored_by_its_last_loss(has_eval_data):
    losses = {"completed": 0.71, "stopped": 0.12, "running": 0.05, "paused": 0.3, "failed": 0.01}
    trials = [trial(state, has_eval_data, loss=loss) for state, loss in losses.items()]
    infer_eval_data(trials)
    info = seen(rank(*trials))
    assert [each.score for each in info.trials] == [0.05, 0.12, 0.3, 0.71, None]
    assert (info.best.state, info.notes) == ("stopped", ())


@pytest.mark.parametrize("state", ["running", "paused", "stopped"])
def test_a_training_loss_never_competes_with_evaluations(state):
    info = seen(rank(trial(state, loss=0.01), trial("completed", eval={"loss": 0.5})))
    assert [each.score for each in info.trials] == [0.5, None]


def test_a_stale_score_does_not_win_and_is_explained():
    stale = trial("stopped", eval={"loss": 0.1}, eval_step=5)
    info = seen(rank(stale, trial("completed", eval={"loss": 0.5})))
    assert (info.best.number, info.trials[1].score) == (2, None)
    assert "trial 1 stopped without an evaluation" in sweep_report.verdict(info)
    row = rows(info)[1]
    assert (row["rank"], row["loss"], row["eval_step"]) == ("", "", "5")
    assert row["reason"] == "it was stopped without an evaluation"


@pytest.mark.parametrize(
    ("states", "stopped", "state"),
    [
        ("completed completed", True, "completed"),
        ("completed stopped", True, "stopped"),
        ("completed stopped", False, "completed"),
        ("failed stopped", False, "stopped"),
        ("failed failed", True, "failed"),
        ("queued stopped", True, "running"),
    ],
)
def test_a_sweep_is_stopped_only_while_a_trial_is(states, stopped, state):
    assert rank(*map(trial, states.split()), stopped=stopped).state == state


@pytest.mark.parametrize(
    ("only", "note"),
    [
        (trial("running", eval={"loss": 1, "f1": 1}), "goal; they report f1 and loss"),
        (trial("stopped", False, loss=1), "the training loss, since the model has no eval_data"),
        (trial("completed", eval={"acc": math.nan}), "no trial has a finite acc"),
    ],
)
def test_a_goal_that_no_trial_reports_is_explained_as_soon_as_that_shows(only, note):
    [said] = seen(rank(only, goal="acc")).notes
    assert said.endswith(note)
    assert not rank(trial("running", loss=1), goal="acc").notes


def test_a_deleted_winner_is_explained_and_a_deleted_loser_is_not():
    trials = [trial("completed", deleted=acc != 0.8, eval={"acc": acc}) for acc in (0.9, 0.8, 0.7)]
    info = seen(rank(*trials, goal="acc"))
    assert (info.best.number, info.trials[0].reason) == (2, "its run was deleted")
    assert info.notes[0].startswith("trial 1 had the best acc, 0.9, but its run was deleted")
    assert not rank(*trials[1:], goal="acc").notes


def test_a_restart_is_warned_of_and_remembered_until_its_result_is_matched():
    winner, other = (trial("completed", eval={"loss": loss}) for loss in (0.12, 0.5))
    before = rank(winner, other)
    assert sweep_report.restart_warning(seen(before), 1) == (
        "trial 1's loss of 0.12, the best so far, is no longer ranked; "
        "its weights stay in the run s-1"
    )
    goal = before.sweep.spec.settings.goal
    again = winner.restarted(goal).restarted(goal)
    assert "trial 1 had loss 0.12 before it was restarted" in rank(again, other).notes[0]
    again.state, again.progress = State.COMPLETED, winner.progress
    assert not rank(again, other).notes


def test_no_control_character_reaches_the_spreadsheet():
    failed = trial("failed", eval={"a\x08": 1})
    failed.failure, failed.values = "\x1b[31m=red\x1b[0m\x07\x1b\r\0", {"params.v": ["\x9b\u202e"]}
    [row] = rows(seen(rank(failed)))
    assert (row["failure"], row["params.v"]) == (r"'=red\x07\x1b\r\x00", r'["\x9b\u202e"]')
    assert all(map(str.isprintable, row))


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"execution": "sequential"}, "waiting for its turn: the trials run one at a time"),
        ({"pool_size": 2}, "waiting for room in the pool of 2 workers"),
        ({"pool_size": 8}, "waiting for room: the cluster has 4 workers"),
    ],
)
def test_an_unstarted_trial_says_what_it_waits_for(settings, why):
    assert why_unstarted(rank(**settings).sweep.spec.settings, [make_run()], 4) == why


def test_a_running_trial_that_its_pool_has_no_room_for_is_waiting():
    lives = [Lifecycle(make_run(name)) for name in "ab"]
    for life in lives:
        life.run.pool, life.run.state = Pool(sweep_id="s", trial=1, size=1), State.RUNNING
    settle(lives, make_nodes(4))
    first, second = Trial(number=1), Trial(number=2)
    first.follow(lives[0].run)
    second.follow(lives[1].run)
    assert (first.is_waiting, second.is_waiting) == (False, True)
    assert second.reason("loss").endswith("other trials hold the sweep's pool of 1 worker")
    assert [each.is_waiting for each in seen(rank(first, second)).trials] == [False, True]


def placed(eval_samples=8, is_trial=True):
    run = make_run()
    cluster = start(run, workers=1)
    run.pool = Pool(sweep_id="s", trial=1, size=None) if is_trial else None
    run.data_groups = [DataGroup(view=DataView(samples=(64, eval_samples)))]
    return cluster, cluster.runs[run.id]


def end_generation(life, progress, stopped=False):
    checkpoint = Checkpoint(name="last", files=[], progress=progress)
    generations.checkpointed(life, checkpoint, commit=1, last=True, complete=False, stopped=stopped)


def paused(**keys):
    cluster, life = placed(**keys)
    steering.pause(life)
    end_generation(life, PERIODIC)
    return cluster, life


@pytest.mark.parametrize("when", ["paused", "pausing", "without a worker"])
def test_a_trial_that_is_stopped_unevaluated_gets_one_generation_for_that(when):
    cluster, life = paused() if when == "paused" else placed()
    if when == "pausing":
        steering.pause(life)
    steering.stop(life)
    if when != "paused":
        end_generation(life, PERIODIC, stopped=when != "pausing")
    assert (life.run.state, life.run.awaits_evaluation) == (State.QUEUED, True)
    with pytest.raises(StateError, match="being stopped"):
        steering.pause(life)
    generations.restore_from(life, life.run.saved)
    cluster.reconcile(0)
    assert life.run.seats
    end_generation(life, PERIODIC, stopped=True)  # as an older server would
    assert life.run.state == State.STOPPED


def test_a_stop_takes_no_more_where_there_is_nothing_to_rank_or_to_evaluate():
    for _, life in (paused(is_trial=False), paused(eval_samples=0)):
        steering.stop(life)
        assert life.run.state == State.STOPPED
    _, life = placed()
    steering.stop(life)
    end_generation(life, FINAL, stopped=True)
    assert life.run.state == State.STOPPED


def test_a_second_stop_does_without_the_evaluation():
    _, life = paused()
    steering.stop(life)
    steering.stop(life)
    assert (life.run.state, life.run.progress) == (State.STOPPED, PERIODIC)


def test_a_stop_does_not_wait_for_ever_for_a_worker():
    cluster, life = paused()
    cluster.nodes["w0"].drained = True
    steering.stop(life)
    for now, state in ((0, "queued"), (EVALUATION_WAIT_SECONDS, "queued"), (61, "stopped")):
        cluster.reconcile(now)
        assert life.run.state == state
