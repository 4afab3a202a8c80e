"""The mean of DDP's compressed gradients, from the ranks' hook through the servers' stripes."""

import itertools
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from rainband.spec import RunSpec
from rainband.tensors.codecs import mean_codec, push_codec
from rainband.trainer.torchrun.calls import Calls
from rainband.trainer.torchrun.gradients import _Compressor
from rainband.v1 import shard_pb2 as pb
from rainband_ps.summing.collective import Stripe

RANKS, COUNT = 3, 1 << 15


class Network:
    """Stands for the links of all ranks, and for two shards."""

    def __init__(self, spec):
        self._codec, self._residuals, self._open = mean_codec(spec), [{}, {}], []
        channel = pb.Channel(name="all", ranks=range(RANKS))
        calls = Calls(self, channel, timedelta(1), Path("/nowhere"))
        groups = (
            SimpleNamespace(calls=calls, room_numbers=itertools.count()) for _ in range(RANKS)
        )
        self._hooks = [_Compressor(group, push_codec(spec)) for group in groups]
        self._parameter = torch.zeros(COUNT)

    def start(self, collective):
        collective.number(0, "0")
        self._open.append(collective)

    def average(self, gradients):
        self._open = []
        futures = [
            hook.average(
                SimpleNamespace(buffer=own.clone, parameters=lambda: [self._parameter], index=int)
            )
            for hook, own in zip(self._hooks, gradients, strict=True)
        ]
        for shard, span in self._open[0].stripes([1, 1]):
            self._work_out(Stripe(self._codec, self._residuals[shard]), span)
        for collective in self._open:
            assert collective.is_held
            collective.finish()
            collective.future.set_result(None)
        return [future.wait().clone() for future in futures]

    def _work_out(self, stripe, span):
        for rank, collective in enumerate(self._open):
            call = pb.Collective(stripe=span)
            call.MergeFrom(collective.message)
            share = stripe.join(rank, call)
            for given in collective.given:
                bucket = given.within(span)
                for piece in bucket.cut(4096 << rank) if bucket else ():  # each link has its own
                    share.add(piece.describe(""), memoryview(bytearray(given.data_of(piece))))
        for rank, (chunk, data) in (each for job in stripe.jobs() for each in job()):
            self._open[rank].take(chunk, memoryview(bytearray(data)))
            self._open[rank].count(chunk, data)


def spec_with(compression):
    return RunSpec(torchrun="train.py", workers=RANKS, compression=compression).with_defaults()


def rounded(codec, values, parts):
    """Q in the equations. `topk` chooses within each part."""
    out = torch.empty_like(values)
    for own, target in zip(values.chunk(parts), out.chunk(parts), strict=True):
        codec.decode(codec.encode(own.clone()), target)
    return out


@pytest.mark.parametrize("compression", ["bf16", "int8", "int4", "topk"])
def test_it_follows_its_equations(compression):
    spec, generator = spec_with(compression), torch.Generator().manual_seed(0)
    network, parts = Network(spec), 8 if compression == "topk" else 1
    own_errors, servers_error = torch.zeros(RANKS, COUNT), torch.zeros(COUNT)
    given, received = torch.zeros(COUNT), torch.zeros(COUNT)
    for _ in range(4):
        gradients = torch.randn(RANKS, COUNT, generator=generator)
        wanted = gradients + own_errors
        sent = torch.stack([rounded(push_codec(spec), own, parts) for own in wanted])
        own_errors = wanted - sent
        total = sent.mean(0) + servers_error
        mean = rounded(mean_codec(spec), total, parts)
        servers_error = total - mean

        first, *others = network.average(gradients)
        assert all(torch.equal(first, other) for other in others)
        # A sum in another order tips a few values over to the next level.
        assert ((first - mean).abs() > 1e-5).float().mean() < (
            0.1 if compression == "bf16" else 0.01
        )
        given, received = given + gradients.mean(0), received + first
    held_back = own_errors.mean(0) + servers_error
    assert (given - received - held_back).norm() < 0.3 * held_back.norm()


@pytest.mark.parametrize("compression", ["bf16", "int8", "int4", "topk"])
def test_an_overflow_reaches_every_rank_and_leaves_nothing_behind(compression):
    network = Network(spec_with(compression))
    gradients = torch.randn(RANKS, COUNT, generator=torch.Generator().manual_seed(0))
    overflowed = gradients.clone()
    overflowed[1, 5] = torch.inf
    assert not any(mean.isfinite().all() for mean in network.average(overflowed))
    assert all(mean.isfinite().all() for mean in network.average(gradients))
