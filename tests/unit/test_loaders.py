"""What a loader process sends back: a batch's own values, and no more."""

import pickle

import pytest
import torch

from rainband.trainer.data.loaders import as_bytes

WHOLE = torch.arange(100_000.0)


class Image(torch.Tensor):
    pass


def round_trip(value):
    data = as_bytes(value)
    assert len(data) < 5_000
    return pickle.loads(data)  # noqa: S301


@pytest.mark.parametrize(
    "tensor",
    [
        WHOLE[500:520],
        WHOLE[7],
        WHOLE[3:3],
        WHOLE.view(10, -1)[:, 5],
        WHOLE[:12].view(3, 4).T,
        WHOLE[:4].expand(3, 4),
        torch.ones(1).expand(100_000),
        torch.from_numpy(WHOLE.numpy()[::10_000]),
        WHOLE.bfloat16()[:8],
        WHOLE.to(torch.complex64)[:8].conj(),
        WHOLE[:8].requires_grad_(),
        torch.eye(3).to_sparse(),
    ],
    ids=lambda tensor: f"{tensor.dtype}{list(tensor.shape)}",
)
def test_a_view_travels_without_the_rest_of_its_storage(tensor):
    [arrived] = round_trip({"samples": [tensor]})["samples"]
    torch.testing.assert_close(arrived, tensor, rtol=0, atol=0)
    assert arrived.requires_grad == tensor.requires_grad


def test_a_view_keeps_its_class_and_attributes_and_is_left_as_it_was():
    view = WHOLE[:8].as_subclass(Image)
    view.label = "cat"
    first, second = round_trip([view, view])
    assert (type(first), first.label, first is second) == (Image, "cat", True)
    assert view.data_ptr() == WHOLE.data_ptr()
