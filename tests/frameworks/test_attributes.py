"""What hooks leave in plain attributes reaches another worker, with no framework involved."""

from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from rainband import RunSpec
from rainband.errors import ModelError
from rainband.trainer.code.recipe import Recipe
from rainband.trainer.frameworks.attributes import Attributes
from rainband.trainer.frameworks.places import Survey
from rainband.trainer.frameworks.skipping import Skips
from rainband.trainer.packing import decode_state, encode_state


class Ramp:
    scale = 1.0


def new_skips(*names):
    return Skips(Recipe(Path("model.py"), list, list), RunSpec(model="model.py", skip=names))


def new_worker():
    model = nn.TransformerEncoderLayer(2, 1, 2)
    model.ramp, model.shadow, model.losses, model.best = Ramp(), {"w": torch.zeros(2)}, [], 9.0
    survey = partial(Survey, model, {}, Path(__file__).parent, ())
    return model, Attributes(survey, new_skips(), is_alone=False)


def hand_over(giver, taker):
    taker.load_state_dict(decode_state(encode_state(giver.state_dict(), ""), torch.device("cpu")))


def test_a_worker_that_joins_gets_what_hooks_have_changed_and_not_what_batches_gathered():
    (model, attributes), (other, others) = new_worker(), new_worker()
    with attributes.hook("on_epoch", is_frequent=False):
        model.ramp.scale, model.dropout.p = 2.0, 0.5
        model.linear1.requires_grad_(False).eval()
        model.shadow["w"].data += 1
    with attributes.batch("training"):
        model.losses.append(3.0)
    hand_over(attributes, others)
    assert (other.ramp.scale, other.dropout.p, other.losses) == (2, 0.5, [])
    assert other.shadow["w"].tolist() == [1, 1]
    assert (other.linear1.training, other.linear1.bias.requires_grad) == (False, False)


def test_a_worker_that_goes_back_loses_what_later_hooks_have_changed():
    (model, attributes), (_, earlier) = new_worker(), new_worker()
    with attributes.hook("on_epoch", is_frequent=False):
        model.ramp.scale, model.dropout.p = 2.0, 0.5
    hand_over(earlier, attributes)
    assert (model.ramp.scale, model.dropout.p) == (1, 0.1)


def test_a_report_may_come_of_a_workers_own_batches_but_the_training_may_not():
    model, attributes = new_worker()
    with attributes.batch("training"):
        model.losses.append(3.0)
    with attributes.hook("on_epoch", is_frequent=False):
        model.best = model.losses.pop()
    with attributes.batch("training"):
        model.losses.append(2.0)
    refusal = pytest.raises(ModelError, match=r"depends on model\.best.*`skip: \[on_epoch\]`")
    with refusal, attributes.batch("training"):
        model.losses.append(model.best)
    assert "best" not in vars(type(model))


def test_a_refusal_repeats_what_is_skipped_already():
    skips = new_skips("backward")
    for name in ("backward", "Pruning"):
        skips.require(name, f"no {name}")
    with pytest.raises(ModelError, match=r"py: no Pruning; .* `skip: \[backward, Pruning\]`"):
        skips.settle()
