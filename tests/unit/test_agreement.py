"""The vote on the workers' weights, from real checksums."""

import pytest
import torch

from rainband.job.position import RunPosition
from rainband.trainer.device.device import Device
from rainband.trainer.model.checksum import start_checksum
from rainband.v1.shard_pb2 import Checksum
from rainband_ps.decide.on_workers.agreement import ROUNDING_STEPS, Agreement, Dissent

SEATS, LAST = (1, 2, 3), 999


def weights(change=lambda tensors: None):
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(shape, generator=generator) / 50 for shape in [(64,), (512, 512)]]
    tensors += [torch.zeros(8), torch.ones(300).bfloat16(), torch.ones(4096), torch.zeros(0)]
    change(tensors)
    return tensors


def vote(*models, step=1, hardware=(0, 0, 0), voters=None, agreement=None):
    agreement = agreement or Agreement(RunPosition(), LAST)
    for seat, model, kind in zip(SEATS, models, hardware, strict=False):
        values = start_checksum(model, Device())().values
        agreement.add(step, seat, Checksum(values=values, hardware=kind))
    return agreement.dissent(step, voters or SEATS[: len(models)])


CHANGES = {
    "one value": lambda tensors: tensors[1][7, 7].add_(0.01),
    "one sign": lambda tensors: tensors[1][7, 7].neg_(),
    "the same sum": lambda tensors: tensors[1][7, :2].add_(torch.tensor([1.0, -1.0])),
    "not finite": lambda tensors: tensors[1][7, 7].fill_(torch.nan),
    "a decay": lambda tensors: tensors[1].mul_(0.999),
}


@pytest.mark.parametrize("odd", SEATS)
@pytest.mark.parametrize("change", CHANGES)
def test_two_outvote_one_in_any_order_and_the_tensor_is_named(change, odd):
    models = [weights(CHANGES[change]) if seat == odd else weights() for seat in SEATS]
    assert vote(*models) == Dissent([odd], tensor=1)


def test_one_against_one_waits_for_a_third_and_without_one_has_no_majority():
    models = weights(CHANGES["one value"]), weights()
    assert vote(*models, voters=SEATS) is None
    assert vote(*models) == Dissent([1, 2], tensor=1, has_majority=False)


def test_finite_weights_stand_against_others_and_a_divergence_of_all_is_no_dissent():
    broken = weights(CHANGES["not finite"])
    assert vote(broken, weights()) == Dissent([1], tensor=1)
    assert vote(broken, broken) is None


def rounded(share):
    def change(tensors):
        tensors[1].mul_(
            1 + share * torch.randn(512, 512, generator=torch.Generator().manual_seed(1))
        )

    return weights(change)


def test_rounding_is_no_dissent():
    assert vote(weights(), rounded(1e-6)) is None


def test_unlike_hardware_may_drift_apart_and_is_put_right_now_and_then_with_no_blame():
    models, unlike = (weights(), rounded(1e-2)), (0, 1)
    assert vote(*models, hardware=unlike) is None
    assert vote(*models, hardware=unlike, step=ROUNDING_STEPS) == Dissent([2], 1, is_rounding=True)
    assert vote(*models, hardware=unlike, step=LAST).is_rounding
    flipped = weights(lambda tensors: tensors[1][7, 7].add_(1))
    assert not vote(weights(), flipped, hardware=unlike).has_majority


def test_a_tensor_with_a_large_sum_is_held_to_its_norm():
    odd = weights(lambda tensors: tensors[4][0].add_(0.1))
    assert vote(weights(), weights(), odd) == Dissent([3], tensor=4)


def test_hardware_that_differed_for_a_moment_is_held_to_the_same_bits_again():
    agreement, odd = Agreement(RunPosition(), LAST), weights(CHANGES["one value"])
    assert vote(weights(), weights(), hardware=(0, 1), agreement=agreement) is None
    assert vote(weights(), weights(), step=2, agreement=agreement) is None
    assert vote(weights(), weights(), odd, step=3, agreement=agreement) == Dissent([3], tensor=1)
