"""What the coordinator and the `train` command decide about a greater length."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from rainband import RunSpec, SpecError, StateError
from rainband.calls.out_folder import Bookmark, OutFolder, default_folder
from rainband.calls.submission import Submission
from rainband.launch.resuming import find_bookmark, new_length, new_workers
from rainband_coordinator.decide import generations, steering
from rainband_coordinator.decide.extension import extension_of
from rainband_coordinator.decide.lifecycle import Lifecycle
from rainband_coordinator.decide.records import Checkpoint, Origin, Progress, Run, State

BLUEPRINT = SimpleNamespace(train_samples=640, eval_samples=64, own_scheduler=False)
"""Ten steps in an epoch."""


def completed(keys=None, progress=None, **fields):
    spec = RunSpec(model="model.py", **{"epochs": 2} | (keys or {})).with_defaults()
    progress = Progress(**{"steps": 20, "total_steps": 20, "eval": {"loss": 1}} | (progress or {}))
    usual = {"state": State.COMPLETED, "is_extendable": True, "submitted_at": 0}
    saved = Checkpoint(name="1-1", files=[], progress=progress)
    return Run(
        id="abc",
        name="a",
        spec_json=spec.to_json(),
        progress=progress,
        saved=saved,
        **usual | fields,
    )


@pytest.mark.parametrize(
    ("keys", "epochs", "max_steps", "expected"),
    [
        ({}, 4, None, (4, None, 40)),
        ({}, None, 25, (None, 25, 25)),
        ({"epochs": None, "max_steps": 20}, 3, None, (3, None, 30)),
        ({"max_steps": 35}, 4, None, (4, 35, 35)),
    ],
)
def test_the_other_limit_stays_unless_it_ends_the_run(keys, epochs, max_steps, expected):
    extension = extension_of(completed(keys), BLUEPRINT, epochs, max_steps)
    spec = json.loads(extension.spec_json)
    assert (spec["epochs"], spec["max_steps"], extension.total_steps) == expected


@pytest.mark.parametrize(
    ("run", "epochs", "error", "message"),
    [
        (completed(), 1, SpecError, "it is 20 steps long, and with epochs 1 it would be 10"),
        (completed(state=State.RUNNING), 1, SpecError, "give a larger"),
        (completed(), 2, StateError, "give a larger"),
        (completed(state=State.RUNNING), 4, StateError, "pause it first"),
        (completed(state=State.STOPPED), 4, StateError, "stopped.*--weights run:abc"),
        (completed(is_extendable=False), 4, StateError, "no optimizer state;.*--weights run:abc"),
        (completed(progress={"best_step": 10}), 4, StateError, "weights of step 10.*--weights"),
        (completed(progress={"best_step": 10}, state=State.PAUSED), 4, StateError, "step 10"),
    ],
)
def test_a_refusal_names_its_cause_and_the_way_out(run, epochs, error, message):
    with pytest.raises(error, match=message):
        extension_of(run, BLUEPRINT, epochs, None)


def test_an_extended_run_says_what_becomes_of_its_schedule_and_its_scores_are_not_final():
    keys = {"solver": {"lr_policy": "cosine"}, "mode": {"type": "averaging", "sync_freq": 3}}
    life = Lifecycle(completed(keys))
    stored = life.run.saved
    steering.extend(life, extension_of(life.run, BLUEPRINT, 4, None))
    generations.restore_from(life, stored)
    progress = life.run.progress
    assert (life.run.state, progress.total_steps, progress.eval_step) == ("queued", 40, 20)
    said = "\n".join(event.text for event in life.events)
    assert "extended from 20 to 40 steps" in said
    assert "at step 20 the rate goes from 0 to 0.5 times its base" in said
    assert "averaged at step 20" in said


class Folder:
    """Of a script that sets `epochs` to 2 and `batch_size` to 16 itself."""

    def __init__(self, path, is_complete, **flags):
        self.out, first = OutFolder(path), self.submission(**flags)
        settled = first.spec.over({"epochs": 2, "batch_size": 16}).with_defaults()
        settled = settled.replace({"mode.optimizer_on": "workers"}).to_dict()
        command = json.loads(first.spec.to_submission())
        self.out.write_bookmark(
            Bookmark("abc", None, command, first.bundle_digest, settled, is_complete)
        )

    def submission(self, root="/a", code=b"code", **flags):
        return Submission(RunSpec(script=f"{root}/fit.py", project=root, **flags), code, None)

    def resume(self, **flags):
        submission = self.submission(**flags)
        return new_length(find_bookmark(self.out, submission, None), submission)


@pytest.mark.parametrize(
    ("flags", "length"),
    [
        ({}, {}),
        ({"batch_size": 16, "epochs": 2, "mode": {"optimizer_on": "auto"}}, {}),
        ({"root": "/moved"}, {}),
        ({"epochs": 3}, {"epochs": 3}),
        ({"max_steps": 99}, {"max_steps": 99}),
    ],
)
def test_a_command_is_compared_with_what_the_run_really_has(tmp_path, flags, length):
    assert Folder(tmp_path, False).resume(**flags) == length


@pytest.mark.parametrize(
    ("flags", "workers"), [({"workers": 4}, 4), ({"workers": 2}, None), ({}, None)]
)
def test_a_command_may_resume_with_other_workers(tmp_path, flags, workers):
    folder = Folder(tmp_path, False, workers=2)
    submission = folder.submission(**flags)
    assert new_workers(find_bookmark(folder.out, submission, None), submission) == workers


def test_more_workers_leave_the_steps_of_a_run_that_never_named_its_batches_per_step():
    run = completed({"workers": 2}, origin=Origin(model_bytes=1, sha256=""))
    life = Lifecycle(run)
    life.respecify(run.spec.replace({"batches_per_step": None}).to_json())
    steering.scale(life, 5)
    assert (run.most_workers, run.spec.workers, run.spec.step_batches) == (5, 5, 2)
    run.state = State.RUNNING
    with pytest.raises(SpecError, match="its workers is 5; pause it first"):
        steering.scale(life, 6)


@pytest.mark.parametrize(
    ("first", "flags", "message"),
    [
        ({}, {"batch_size": 64}, "batch_size was 16 and is now 64"),
        ({"batch_size": 8}, {}, "batch_size was 8"),
        ({"workers": 2}, {"batches_per_step": 3}, "batches_per_step was 2 and is now 3"),
        ({}, {"epochs": 1}, "epochs was 2 and is now 1"),
        ({}, {"epochs": 3, "seed": 1}, "spec: seed was 0 and is now 1. "),
        ({}, {"root": "/moved", "code": b"other"}, "script was /a/fit.py.*project.root was /a"),
    ],
)
def test_any_other_change_is_refused(tmp_path, first, flags, message):
    with pytest.raises(SpecError, match=message):
        Folder(tmp_path, False, **first).resume(**flags)


@pytest.mark.parametrize("flags", [{}, {"epochs": 2}, {"epochs": 1}])
def test_a_completed_run_needs_a_greater_length(tmp_path, flags):
    with pytest.raises(SpecError, match=r"already complete.*larger --epochs.*--weights"):
        Folder(tmp_path, True).resume(**flags)


def test_resume_prefers_an_unfinished_folder_to_a_later_completed_one(tmp_path):
    unfinished = Folder(tmp_path / "a", False).out
    Folder(tmp_path / "a-2", True)
    assert default_folder(tmp_path, "a", resume=True) == tmp_path / "a"
    unfinished.write_bookmark(replace(unfinished.read_bookmark(), is_complete=True))
    assert default_folder(tmp_path, "a", resume=True) == tmp_path / "a-2"
