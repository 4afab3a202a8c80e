"""What users are told of suspended workers, old scores, failures and releases.

A real coordinator answers, in this process, about a run and nodes that the test has put there.
"""

import json
import re
from contextlib import closing

import pytest

import rainband
from rainband.calls.out_folder import OutFolder
from rainband.job.release import VERSION
from rainband.node.attachment import Attachment
from rainband.node.head import Head
from rainband.records import Failure as ShownFailure
from rainband.reports.run_report import outcome
from rainband.rpc.address import Address
from rainband.security import Security
from rainband.v1 import control_pb2, node_pb2
from rainband_coordinator.decide.records import Failure, Intent, Progress, State
from tests.support.stage import NAME

MESSAGE, TRACEBACK = "ImportError: no <i>peft</i>", '  File "model.py", line 3, in <module>'
FAULT = Failure(message=f"\x1b[31m{MESSAGE}", traceback=f"{TRACEBACK}\x07", node="worker-1")


def summary(stage, folder):
    OutFolder(folder).write_summary(stage.info())
    return json.loads((folder / "summary.json").read_text())


def test_a_sound_run_with_its_final_score_gets_no_remark(stage, cli, tmp_path):
    assert (stage.info().benched, stage.info().eval_step) == ((), None)
    assert not {"benched", "eval_step"} & summary(stage, tmp_path).keys()
    texts = [cli("show abc"), cli("runs"), cli("nodes"), outcome(stage.info())]
    for text in (*texts, *map(stage.page, ("/runs/abc", "/runs", "/nodes"))):
        assert not re.search("suspended|at step|mended", text)


@pytest.mark.parametrize("step", [0, 40])
def test_a_score_that_is_not_final_is_shown_with_its_step(stage, cli, tmp_path, step):
    stage.run.state, stage.run.progress.eval_step = State.PAUSED, step
    assert stage.info().eval_step == summary(stage, tmp_path)["eval_step"] == step
    assert json.loads(cli("show abc --json"))["eval_step"] == step
    texts = [cli("show abc"), cli("runs"), outcome(stage.info())]
    for text in (*texts, stage.page("/runs"), stage.page("/compare?run=abc")):
        assert f"loss 0.5 (at step {step})" in text
    assert f"0.5 <small>at step {step}</small>" in stage.page("/runs/abc")


def test_a_listing_shortens_the_scores_and_keeps_their_step(stage, cli):
    stage.run.progress = Progress(eval={f"metric-{n}": 1 for n in range(9)}, eval_step=40)
    assert cli("runs").endswith("... (at step 40)\n")


def test_a_run_names_its_suspended_workers_and_their_faults(stage, cli, tmp_path):
    stage.run.suspended = {"w1": FAULT}
    told = {"message": FAULT.message, "traceback": FAULT.traceback, "node": "worker-1"}
    assert stage.info().benched == (ShownFailure(**told),)
    assert summary(stage, tmp_path)["benched"] == [told | {"after_training": False}]
    assert json.loads(cli("show abc --json"))["benched"] == [told | {"after_training": False}]
    assert cli("show abc").endswith(f"\n\nsuspended worker-1: {MESSAGE}\n{TRACEBACK}\\x07\n")
    assert f"\nsuspended worker-1: {MESSAGE}\n" in outcome(stage.info())
    html = stage.page("/runs/abc")
    assert "worker-1 is suspended, and will be tried again later: ImportError: no &lt;i&gt;" in html
    assert "line 3, in &lt;module&gt;" in html
    stage.run.state = State.COMPLETED
    assert "worker-1 was suspended: ImportError" in stage.page("/runs/abc")


def test_a_fault_that_workers_share_is_shown_once(stage, cli):
    stage.run.suspended = {"w0": FAULT.model_copy(update={"node": "worker-0"}), "w1": FAULT}
    shown = cli("show abc")
    assert "suspended worker-0, worker-1: " in shown
    assert shown.count(TRACEBACK) == 1


def test_nodes_show_their_releases_and_the_runs_that_suspended_them(stage, cli):
    stage.run.suspended = {"w1": FAULT}
    expected = [("<u>0.1", ()), (VERSION, (NAME,))]
    with rainband.Client() as client:
        assert [(node.version, node.benched_for) for node in client.nodes()] == expected
    listed = json.loads(cli("nodes --json"))
    assert [(node["version"], tuple(node["benched_for"])) for node in listed] == expected
    _, sound, suspended = cli("nodes").splitlines()
    assert (sound.split()[4], "suspended" in sound) == ("<u>0.1", False)
    assert (suspended.split()[4], suspended.endswith(f"suspended for {NAME}")) == (VERSION, True)
    _, sound, suspended = stage.page("/nodes").split('<tr id="node-')
    assert ("&lt;u&gt;0.1" in sound, "suspended" in sound) == (True, False)
    assert VERSION in suspended
    assert 'suspended for <a href="/runs/abc#suspended">&lt;b&gt;[red]digits</a>' in suspended


def test_a_run_that_is_about_to_fail_says_so_and_cannot_be_steered(stage):
    stage.run.intent = Intent.FAIL
    html = stage.page("/runs/abc")
    assert "it is failing; saving what it has trained first" in html
    assert re.findall(r'<button id="(\w+)"[^>]* disabled', html) == ["pause", "stop"]


@pytest.mark.parametrize("steps", [0, 50])
def test_a_failed_run_offers_to_resume_and_to_export_what_it_has(stage, cli, steps):
    stage.run.state, stage.run.failure, stage.run.progress.steps = State.FAILED, FAULT, steps
    shown, html = cli("show abc"), stage.page("/runs/abc")
    assert "continue with: rainband resume abc\n" in shown
    assert ("rainband submit FILE --from abc" in shown) == bool(steps)
    assert ("step 50 with: rainband export abc --out DIR" in shown) == bool(steps)
    assert "it can be resumed" in html
    assert ("Its weights of step 50 can be downloaded" in html) == bool(steps)


@pytest.mark.parametrize(("told", "named"), [("", "0.1.0"), ("0.2.0", "0.2.0"), ("9.0.0", "9.0.0")])
def test_a_node_takes_no_orders_from_a_coordinator_of_another_release(stage, told, named):
    stage.node_service.version, orders = told, []
    attachment = Attachment(
        Head(Address.parse(stage.address)),
        Security("token"),
        control_pb2.Node(name="box", role=control_pb2.ROLE_WORKER),
        lambda _: node_pb2.AttachRequest(),
        orders.append,
    )
    both = f"box has Rainband {VERSION} and the coordinator has {named}"
    with closing(attachment), pytest.raises(rainband.StateError, match=both):
        attachment.run()
    assert orders == []
