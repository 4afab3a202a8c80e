"""What reading the code tells of an optimizer that its loop keeps."""

import ast

import pytest

from rainband.job.code_checks import Overrides
from rainband.spec.solver import Solver

KEPT = Overrides(kept="sgd")


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("run = rainband.prepare(m, d, keep={'optimizer': make(args.optimizer)})", "optimizer"),
        ("a = torch.optim.SGD(p, 0.1)\nrun = prepare(m, d, keep=dict(ema=e, sgd=a))", "sgd"),
        ("run = rainband.prepare(m, d)\nrun.keep(d_opt=one)", "d_opt"),
        ("run = rainband.prepare(m, d, keep={'options': options, **more})", ""),
        ("run = rainband.prepare(m, d)\nrun.keep(optimizer=run.optimizer)", ""),
    ],
)
def test_a_script_and_a_model_files_loop_are_read_alike(code, name):
    assert Overrides.of(ast.parse(code), is_script=True).kept == name
    loop = "def train_loop(run):\n    " + code.replace("\n", "\n    ")
    assert Overrides.of(ast.parse(loop)).kept == name
    assert not Overrides.of(ast.parse(f"{loop}\ndef build_optimizer(model): ...")).kept


@pytest.mark.parametrize(
    ("solver", "refused"),
    [
        (Solver(clip_norm=1), []),
        (Solver(lr=0.001), ["solver.lr"]),
        (Solver(type="adam", warmup_steps=5), ["solver.type", "solver.warmup_steps"]),
        (Solver().with_defaults(), []),  # as in a spec.yaml that an earlier release wrote
        (Solver(lr=0.5).with_defaults(), ["solver.lr"]),
    ],
)
def test_the_keys_that_somebody_chose_are_refused_beside_it(solver, refused):
    assert [key for key, _ in KEPT.problems(dict(solver))] == refused
