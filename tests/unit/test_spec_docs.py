"""The reference page keeps up with the models."""

import re
from pathlib import Path

import pytest

from rainband.spec import Checkpoint, EarlyStopping, Eval, RunSpec, Solver, parse_setting
from rainband.spec.aims import Plateau
from rainband.spec.code import Project
from rainband.spec.modes import MODES

PAGE = (Path(__file__).parents[2] / "docs/spec.md").read_text(encoding="utf-8")
SECTIONS = {
    "Top-level keys": RunSpec,
    "solver": Solver,
    "plateau": Plateau,
    "project": Project,
    "eval": Eval,
    "checkpoint": Checkpoint,
    "early_stopping": EarlyStopping,
}


def rows_under(heading):
    """The cells of each row that starts with code, in the tables under one heading."""
    body = re.search(rf"^#+ {heading}\n(.*?)^#", PAGE, re.MULTILINE | re.DOTALL)[1]
    lines = [line for line in body.splitlines() if line.startswith("| `")]
    return [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines]


@pytest.mark.parametrize(("heading", "section"), [*SECTIONS.items(), *MODES.items()])
def test_every_key_is_described_and_on_the_page(heading, section):
    defaults = {row[0].rpartition(".")[2]: row[1] for row in rows_under(heading)}
    # A mode's `type` is its heading.
    assert defaults.keys() == section.model_fields.keys() - (
        {"type"} if heading in MODES else set()
    )
    for key, field in section.model_fields.items():
        assert field.description
        if isinstance(field.default, int | float):
            assert parse_setting(f"{key}={defaults[key]}") == (key, field.default)


def test_the_table_of_optimizer_defaults_is_true():
    keys, *rows = rows_under("Optimizers")
    assert len(rows) == 7
    for row in rows:
        cells = dict(parse_setting(f"{key}={cell}") for key, cell in zip(keys, row, strict=True))
        assert Solver(type=row[0]).with_defaults(own_scheduler=True) == Solver(**cells)


def test_the_example_is_a_valid_spec():
    spec = RunSpec.from_yaml(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])
    assert (spec.mode.type, spec.workers, spec.solver.lr) == ("elastic", 4, 0.05)
