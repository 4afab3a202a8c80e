"""A shard's mean, while threads deliver the pushes and others send what has been worked out."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from rainband import RunSpec
from rainband.job.blueprint import TensorSpec
from rainband.job.plan import Plan
from rainband.tensors.chunks import Encoded, covered
from rainband.tensors.codecs import BLOCK, Int8
from rainband.tensors.layout import Layout
from rainband.v1 import shard_pb2 as pb
from rainband.v1.shard_pb2 import Commit
from rainband_ps.summing.delivery import CELL
from rainband_ps.summing.streamed_means import StreamedMeans
from tests.support.waiting import wait_for

SIZE = 1300 * CELL
"""In bytes."""
COUNT = SIZE // 4
SPAN = Layout([TensorSpec(name="w", dtype="F32", shape=[COUNT])]).whole


class Push:
    """Random values, in chunks of random sizes up to `most_cells`, in a random order."""

    def __init__(self, chance, session, batch, weight, most_cells, codec=None):
        self.session, self.batch, self.weight = session, batch, weight
        generator = torch.Generator().manual_seed(chance.getrandbits(32))
        self.values, self.chunks, start = torch.randn(COUNT, generator=generator), [], 0
        while start < SIZE:
            stop = min(start + CELL * chance.randint(-(-most_cells // 2), most_cells), SIZE)
            values = self.values[start // 4 : stop // 4]
            chunk = Encoded(len(values), codec.encode(values), codec) if codec else values.clone()
            if codec:
                chunk.decode(values)
            self.chunks.append((start, chunk))
            start = stop
        chance.shuffle(self.chunks)

    def offer(self, means):
        means.offer(self.session, pb.Offer(step=0, batches=[self.batch], weight=self.weight))

    def deliver(self, means, share=1):
        """That share of what it has left."""
        for _ in range(round(share * len(self.chunks))):
            means.arrived(self.session, *self.chunks.pop())


class Receiver:
    """Holds what a worker would: each chunk replaces whatever came before it."""

    def __init__(self):
        self.values, self.received = torch.full([COUNT], torch.nan), 0

    def take(self, chunks):
        for chunk, data in chunks:
            size, copy = covered(chunk, len(data)), bytearray(data)
            place = self.values[chunk.offset // 4 : (chunk.offset + size) // 4]
            if chunk.codec:
                Encoded.read(chunk, memoryview(copy), SPAN).decode(place)
            else:
                place.copy_(torch.frombuffer(copy, dtype=torch.float32))
            self.received += size


@contextmanager
def serving(workers, codec, receivers):
    """Gives step 0's means and some threads. The block must seal it, which ends the sending."""
    means = StreamedMeans(
        Plan(RunSpec(model="model.py", workers=workers, batch_size=1), 100), SPAN, codec
    )
    means.seal(0, 0)
    is_over = threading.Event()

    def check():
        assert not is_over.is_set()

    with ThreadPoolExecutor(len(receivers) + workers) as pool:
        sends = [pool.submit(each.take, means.send(0, None, check)) for each in receivers]
        try:
            yield means, pool
            for send in sends:
                send.result(timeout=30)
        finally:
            is_over.set()


def commit(means, pushes):
    for push in pushes:
        accept = Commit.Accept(
            session=push.session, first_batch=push.batch, weight=push.weight, samples=1
        )
        means.accept(accept, None)
    means.update()
    means.seal(1, 0)


def assert_is_the_mean(values, pushes, codec):
    total = sum(push.weight for push in pushes)
    expected = sum(push.values.double() * push.weight for push in pushes).view(-1, BLOCK) / total
    half_a_level = expected.abs().amax(1, keepdim=True) / 127 / 2 if codec else 0
    assert ((values.view(-1, BLOCK) - expected).abs() <= half_a_level + 1e-5).all()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("session", [3, 4], ids=["by its worker", "by another"])
@pytest.mark.parametrize("codec", [None, Int8()], ids=["raw", "int8"])
def test_the_chunks_add_up_to_the_mean_though_an_offer_is_replaced(codec, session, seed):
    chance = random.Random(seed)
    kept = [Push(chance, 1, 0, 1.0, 512, codec), Push(chance, 2, 2, 2.5, 9, codec)]
    withdrawn = Push(chance, 3, 1, 4.0, 64, codec)
    stand_in = Push(chance, session, 1, chance.choice([4.0, 0.5]), 200, codec)
    receivers = [Receiver(), Receiver()]

    with serving(3, codec, receivers) as (means, pool):

        def begin(push, share):
            push.offer(means)
            push.deliver(means, share)

        def replace():
            means.release(withdrawn.session)
            begin(stand_in, 1)

        list(pool.map(begin, [*kept, withdrawn], [0.75, 0.75, 0.5], timeout=30))
        wait_for(lambda: all(each.received for each in receivers))
        for task in [pool.submit(replace), *(pool.submit(push.deliver, means) for push in kept)]:
            task.result(timeout=30)
        commit(means, chance.sample([*kept, stand_in], 3))
    late = Receiver()
    late.take(means.send(0, None, lambda: None))

    assert_is_the_mean(late.values, [*kept, stand_in], codec)
    assert late.received == SIZE
    for receiver in receivers:
        assert receiver.received > SIZE, "nothing was sent of the wrong guess"
        assert torch.equal(receiver.values, late.values)


def test_a_thread_that_is_stuck_in_the_arithmetic_holds_up_no_arrival():
    is_stuck, may_go_on = threading.Event(), threading.Event()

    class Stuck(Int8):
        def encode(self, values, residual=None):
            is_stuck.set()
            may_go_on.wait()
            return super().encode(values, residual)

    chance, receiver = random.Random(0), Receiver()
    first, second = pushes = [Push(chance, n + 1, n, n + 1.0, 64, Int8()) for n in range(2)]
    with serving(2, Stuck(), [receiver]) as (means, pool):
        try:
            for push in pushes:
                push.offer(means)
            first.deliver(means)
            means.arrived(second.session, *second.chunks.pop())
            assert is_stuck.wait(30)
            pool.submit(second.deliver, means).result(timeout=30)
            assert not receiver.received
        finally:
            may_go_on.set()
        commit(means, pushes)
    assert_is_the_mean(receiver.values, pushes, Int8())
