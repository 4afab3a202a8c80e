"""How the changes of several batches are put together, and how a change is noticed."""

import pytest
import torch

from rainband.errors import SpecError
from rainband.tensors.amendments import Amendments, Edit, merge
from rainband.trainer.model.signs import digest


def edit(places, before, after):
    return Edit(torch.tensor(places), *(torch.tensor(each).float() for each in (before, after)))


def test_an_edited_value_is_the_mean_over_the_batches_that_edited_it():
    first, second = edit([0, 2], [9, 9], [1, 4]), edit([2, 3], [9, 9], [8, 5])
    merged = merge([(Amendments({"w": first}), 3), (Amendments({"w": second}), 1)])
    values = torch.full((4,), 9.0)
    merged.edits["w"].apply(values)
    assert values.tolist() == [1, 9, 5, 5]


def test_a_shard_takes_only_its_own_places():
    values = torch.zeros(2)
    edit([0, 3, 4], [0, 0, 0], [1, 2, 3]).apply(values, first=2)
    assert values.tolist() == [0, 2]


def test_a_stale_edit_keeps_the_updates_since_and_is_not_made_twice():
    values = torch.tensor([3.0, 20.5])
    edit([0, 1], [1, 0], [0.75, 20]).apply(values)
    assert values.tolist() == [2.75, 20.5]


def test_a_modules_tensors_come_from_one_batch_unless_they_have_gradients():
    one, two = torch.ones(1), torch.full((1,), 2.0)
    first = Amendments({}, {"queue.at": one, "head.w": one}, {"head.w"})
    second = Amendments({}, {"queue.keys": two, "other.flag": two, "head.w": two}, {"head.w"})
    merged = merge([(first, 1), (second, 1)]).untrained
    assert {k: float(v) for k, v in merged.items()} == {
        "queue.at": 1,
        "other.flag": 2,
        "head.w": 1.5,
    }


def test_they_come_through_the_wire_whole():
    untrained = {"empty": torch.zeros(0, 3), "flag": torch.tensor(True), "gone": None}
    data = Amendments({"a/b": edit([1], [2], [3])}, untrained, {"flag"}).encode()
    found = Amendments.decode(data)
    torch.testing.assert_close(found.untrained, untrained)
    assert ([each.tolist() for each in found.edits["a/b"]], found.averaged) == (
        [[1], [2], [3]],
        {"flag"},
    )
    for broken in (data[:-1], b"not a file"):
        with pytest.raises(SpecError, match="amendments cannot be read"):
            Amendments.decode(broken)


@pytest.mark.parametrize("shape", [(4, 8), (256, 1024), (333, 777)])
@pytest.mark.parametrize(
    "change", [torch.neg, torch.t, lambda x: x.roll(1, 0), lambda x: x.flip(1), torch.flatten]
)
def test_a_digest_sees_values_that_only_move_or_change_sign(shape, change):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    assert digest(values) == digest(values.clone()) != digest(change(values))
