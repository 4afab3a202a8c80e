"""What hooks leave in plain attributes reaches another worker, with no framework involved."""

from pathlib import Path

import pytest
import torch
from torch import nn

from rainband import RunSpec
from rainband.errors import ModelError
from rainband.trainer.code.recipe import Recipe
from rainband.trainer.frameworks.attributes import Attributes
from rainband.trainer.frameworks.skipping import Skips
from rainband.trainer.packing import decode_state, encode_state
from rainband.trainer.variables.of_hooks import HookedCode, HookVariables


class Ramp:
    scale = 1.0


def new_skips(*names):
    return Skips(Recipe(Path("model.py"), list, list), RunSpec(model="model.py", skip=names))


def new_worker():
    model = nn.TransformerEncoderLayer(2, 1, 2)
    model.ramp, model.shadow, model.losses, model.best = Ramp(), {"w": torch.zeros(2)}, [], 9.0
    model.tuner = torch.optim.SGD([torch.zeros(1)], 0.1)
    code = HookedCode(Path(__file__).parent, model, [])
    variables = HookVariables(code, [], torch.device("cpu"))
    return model, Attributes(variables, new_skips(), is_alone=False)


def hand_over(giver, taker):
    state = encode_state(giver.variables.state_dict(), "")
    taker.variables.load_state_dict(decode_state(state, torch.device("cpu")))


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


def test_an_object_that_saves_its_own_state_travels_too():
    (model, attributes), (other, others) = new_worker(), new_worker()
    with attributes.hook("on_epoch", is_frequent=False):
        model.tuner.param_groups[0]["lr"] = 0.5
    hand_over(attributes, others)
    assert other.tuner.param_groups[0]["lr"] == 0.5


def test_what_a_batch_gathers_and_cannot_be_stored_is_empty_for_a_worker_that_joins():
    (model, attributes), (other, others) = new_worker(), new_worker()
    for _ in range(2):
        with attributes.hook("on_epoch", is_frequent=False):
            model.outputs = []
        with attributes.batch("training"):
            model.outputs.append(lambda: None)
    hand_over(attributes, others)
    assert (len(model.outputs), other.outputs) == (1, [])


def test_a_newly_built_model_gets_what_the_model_holds_now():
    (model, attributes), (other, _) = new_worker(), new_worker()
    with attributes.hook("on_epoch", is_frequent=False):
        model.losses.append(3.0)
        model.losses, model.ramp.scale = [], 2.0
    attributes.variables.copy_to(other)
    assert (other.losses, other.ramp.scale) == ([], 2)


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
    with pytest.raises(
        ModelError, match=r"py: no Pruning; .* `skip: \[backward, Pruning\]`.*--torchrun$"
    ):
        skips.settle()
