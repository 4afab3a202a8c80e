"""Evaluations are reported and judged in step order, whatever order they finish in."""

from itertools import permutations

import pytest

from rainband.job.plan import Plan
from rainband.job.position import RunPosition
from rainband.spec import RunSpec
from rainband.v1.shard_pb2 import BatchResult, Commit, Score, WeightedMean
from rainband_ps.decide.evaluation import Evaluations
from rainband_ps.decide.log import Log
from rainband_ps.decide.roster import Roster
from rainband_ps.decide.tally import Tally

SESSION = 1


class Run:
    """A batch a step, and an evaluation of one batch after each."""

    def __init__(self, steps, **keys):
        spec = RunSpec(model="model.py", batch_size=1, eval={"interval": 1}, **keys)
        plan, self.log = Plan(spec, 100, 1), Log()
        self.tally = Tally(plan, RunPosition())
        self.evaluations = Evaluations(plan, self.tally, self.log, Roster(plan.spec, gather=False))
        for batch in range(steps):
            self.tally.apply([BatchResult(batch=batch, weight=1)], 0)
            self.evaluations.start_if_due()
        self.steps = {snapshot: each.step for snapshot, each in self.evaluations.open.items()}
        self.snapshots = {step: snapshot for snapshot, step in self.steps.items()}
        self.log.drain()

    def finish(self, snapshot, loss):
        if evaluation := self.evaluations.open.get(snapshot):
            evaluation.ledger.lease(SESSION, [0])
        score = Score(snapshot=snapshot, values={"loss": WeightedMean(mean=loss, weight=1)})
        self.evaluations.score(SESSION, [score], b"", 0.0)

    def reported(self):
        return [(point.step, point.values["loss"]) for point in self.tally.evaluations]


@pytest.mark.parametrize(
    ("losses", "best", "last"),
    [
        ([1, 2, 3, 4, 5], 1, 3),
        ([2, 3, 4, 1, 0], 1, 3),
        ([5, 4, 3, 2, 1], 5, 5),
        ([3, 1, 1, 2, 0], 2, 4),
        ([3, 4, 2, 5, 1], 5, 5),
    ],
    ids=["worsening", "better too late", "improving", "a tie", "uneven"],
)
def test_every_order_of_finishing_keeps_the_weights_that_a_plain_loop_would(losses, best, last):
    for order in permutations(range(1, 6)):
        run = Run(5, early_stopping={"patience": 2})
        for step in order:
            run.finish(run.snapshots[step], losses[step - 1])
        held, kept = dict(run.steps), None
        for commit in run.log.drain():
            if commit.HasField("keep"):
                kept = held[commit.keep.snapshot]
            else:
                del held[commit.forget.snapshot]
        position = run.tally.position
        assert (kept, position.best_step, position.best) == (best, best, losses[best - 1])
        assert run.reported() == list(enumerate(losses[:last], start=1))
        assert run.evaluations.is_out_of_patience == (last - best == 2)
        assert held == run.evaluations.open == {}


def test_a_checkpoint_knows_nothing_of_an_evaluation_that_is_ahead_of_its_turn():
    run = Run(2, early_stopping={"patience": 2})
    before = run.tally.position.to_json()
    run.finish(run.snapshots[2], 0.5)
    assert (run.tally.position.to_json(), run.log.drain()) == (before, [])


def test_the_final_evaluation_waits_until_the_best_weights_are_known():
    run = Run(2, early_stopping={"patience": 2})
    run.evaluations.conclude()
    run.finish(run.snapshots[2], 2)
    assert run.log.drain() == []
    run.finish(run.snapshots[1], 1)
    assert run.log.drain()[-2:] == [
        Commit(revert=Commit.Revert()),
        Commit(snapshot=Commit.Snapshot()),
    ]
    run.finish(*run.evaluations.open, 0)
    assert (run.tally.position.best_step, run.tally.position.eval) == (1, {"loss": 0})


def test_a_late_periodic_evaluation_does_not_replace_the_final_one_of_the_same_step():
    run = Run(1)
    run.evaluations.conclude()
    periodic, final = run.evaluations.open
    run.finish(final, 2)
    run.finish(periodic, 1)
    assert run.reported() == [(1, 1), (1, 2)]
    assert run.tally.position.eval == {"loss": 2}


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("stopping", [None, {"patience": 2}])
def test_a_run_that_keeps_the_best_waits_only_if_it_is_deterministic(deterministic, stopping):
    run = Run(1, mode={"deterministic": deterministic}, early_stopping=stopping)
    assert run.evaluations.holds_training == bool(deterministic and stopping)
    run.finish(run.snapshots[1], 1)
    assert not run.evaluations.holds_training


def test_a_run_that_keeps_the_last_weights_waits_and_has_no_best_step():
    run = Run(1, early_stopping={"keep": "last"})
    assert run.evaluations.holds_training
    run.finish(run.snapshots[1], 1)
    assert (run.tally.position.best, run.tally.position.best_step) == (1, None)


def test_the_final_evaluation_of_earlier_weights_replaces_no_point():
    run = Run(2, early_stopping={"patience": 1})
    for step in (1, 2):
        run.finish(run.snapshots[step], step)
    run.evaluations.conclude()
    run.finish(*run.evaluations.open, 1.5)
    curve = {point.step: point.values["loss"] for point in run.tally.points if point.kind == "eval"}
    assert (curve, run.tally.position.eval) == ({1: 1, 2: 2}, {"loss": 1.5})
