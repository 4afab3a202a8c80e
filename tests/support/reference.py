"""Training in plain PyTorch, to compare runs with. Nothing here uses Rainband."""

from itertools import chain
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.utils import parameters_to_vector

from tests.support.models import classifier

MODELS = Path(classifier.__file__).parent
BATCH_SIZE = 4
TOLERANCE = 1e-5


def new_model(weights=None):
    """The classifier as a run with seed 0 builds it, or with the given vector of weights."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = classifier.build_model()
    if weights is not None:
        set_weights(model, weights)
    return model


def weights_of(model):
    return parameters_to_vector(model.parameters()).detach()


@torch.no_grad()
def set_weights(model, weights):
    sizes = [parameter.numel() for parameter in model.parameters()]
    for parameter, values in zip(model.parameters(), weights.split(sizes), strict=True):
        parameter.copy_(values.view_as(parameter))


def trained_weights(run):
    model = new_model()
    model.load_state_dict(run.state_dict())
    return weights_of(model)


def is_close(actual, expected):
    return torch.allclose(actual, expected, rtol=0, atol=TOLERANCE)


def assert_close(actual, expected, what="the weights"):
    assert is_close(actual, expected), f"{what} are off by {(actual - expected).abs().max():.1e}"


def training_set(count):
    return classifier.make_samples(count, seed=1)


def held_out_set(count):
    return classifier.make_samples(count, seed=2)


def loss_on(model, data, samples):
    inputs, labels = (tensor[list(samples)] for tensor in data)
    return F.cross_entropy(model(inputs), labels)


def chunks(items, size):
    return [tuple(items[start : start + size]) for start in range(0, len(items), size)]


def joined(groups):
    return tuple(chain.from_iterable(groups))


def unshuffled_steps(samples, workers=3, epochs=1):
    """Each step as a tuple of batches, and each batch as a tuple of sample numbers."""
    return chunks(chunks(range(samples), BATCH_SIZE), workers) * epochs


def plain_loop(model, optimizers, data, steps, *, schedulers=(), before_step=None, loss=loss_on):
    """Trains on each step's global batch, and gives the losses."""
    losses = []
    for index, step in enumerate(steps):
        model.zero_grad()
        value = loss(model, data, joined(step))
        value.backward()
        losses.append(value.item())
        if before_step:
            before_step(index)
        for each in (*optimizers, *schedulers):
            each.step()
    return losses


def set_rate(optimizer, rate):
    for group in optimizer.param_groups:
        group["lr"] = rate
