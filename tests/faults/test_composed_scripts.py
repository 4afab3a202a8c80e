"""Any script gives what it gives under plain `python`, through kills, joins and a resume."""

import json
import os
import random
import re
import runpy

import pytest
import torch

from tests.support import composed
from tests.support.composed import EPOCHS, OTHERS, RATES, REFUSED, SHAPES, STEPS_PER_EPOCH
from tests.support.scripts import as_a_trainer

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")]

SEEDS = int(os.environ.get("COMPOSED_SCRIPTS", "6"))
STEPS = EPOCHS * STEPS_PER_EPOCH


def choose(seed):
    """The first few scripts have all of the rates between them, as far as their number allows."""
    draw = random.Random(seed)
    idioms = dict([[*RATES.items()][(2 * seed + 2) % len(RATES)]])
    idioms |= draw.sample([*OTHERS.items()], 7)
    if seed % 6 == 5:
        idioms |= [[*REFUSED.items()][seed // 6 % len(REFUSED)]]
    return idioms, SHAPES[seed % len(SHAPES)], draw


def outcome(folder):
    return torch.load(folder / "model.pt"), json.loads((folder / "report.json").read_text())


@pytest.mark.parametrize("seed", range(SEEDS))
def test_it_equals_plain_python_or_is_refused(rig, tmp_path, monkeypatch, seed):
    idioms, shape, draw = choose(seed)
    (script := tmp_path / "fit.py").write_text(composed.compose(idioms, shape))
    refusal = "".join(each.refusal for each in idioms.values())
    workers = draw.choice([2, 3]) if refusal else [3, 1, 2, 3][seed % 4]
    params = {"folder": str(tmp_path), "deaths": draw.sample(range(2, STEPS), 2)}
    keys = {"workers": workers, "min_workers": workers, "checkpoint": {"interval": 3}}
    run = rig.client.submit(
        script, script=True, params=params, max_steps=draw.randrange(4, 13), **keys
    )

    monkeypatch.chdir(tmp_path)
    with as_a_trainer():
        runpy.run_path(str(script), run_name="__main__")
    expected = outcome(tmp_path / "runs/fit/files")

    result = run.wait(timeout=90)
    if refusal:
        assert re.search(refusal, result.failure.message)
        return
    assert result.state == "completed", result.failure
    run.resume(max_steps=STEPS)
    result = run.wait(timeout=90)
    assert (result.state, result.steps) == ("completed", STEPS), result.failure
    assert len(list(tmp_path.glob("died-*"))) == 2
    run.save_files(tmp_path / "out")
    torch.testing.assert_close(outcome(tmp_path / "out/files"), expected, rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(dict(run.state_dict()), dict(expected[0]), rtol=1e-6, atol=1e-6)
