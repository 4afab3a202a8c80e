"""A hook may change a list that the model has made since the run began."""

import torch
from torch import nn

from rainband.trainer.variables.of_hooks import HookedCode, HookVariables


class Gatherer(nn.Linear):
    scores: list[float]


def test_its_first_call_may_empty_it(tmp_path):
    model = Gatherer(1, 1)
    model.scores = []
    variables = HookVariables(HookedCode(tmp_path, model, []), [], torch.device("cpu"))
    model.scores = [0.5, 0.25]
    with variables.calling("after_eval") as changes:
        model.scores.clear()
    assert [change.place[-1] for change in changes] == ["scores"]
