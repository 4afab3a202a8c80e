"""A worker's window, against a link of known rate and delay."""

from collections import deque

import pytest

from rainband.tensors.chunks import BUCKET_BYTES
from rainband.trainer.link.window import SMALLEST_CHUNK, Window


def send(window, rate, delay, seconds, start=0.0, streams=1):
    """Keeps the window full. Gives the share of the rate that it used, and its longest queue."""
    receipts, now, free_at, queue, before = deque(), start, start, 0.0, window.delivered
    while receipts or now < start + seconds:
        while now < start + seconds and (ready := list(filter(window.has_room, range(streams)))):
            for stream in ready:
                window.sent(stream, window.chunk_size, now)
                free_at = max(free_at, now) + window.chunk_size / rate
                receipts.append((free_at + delay, stream))
                queue = max(queue, free_at - now)
        now, stream = receipts.popleft()
        window.answered(stream, now)
    return (window.delivered - before) / (now - start) / rate, queue


@pytest.mark.parametrize("megabits", [100, 1000, 10_000])
@pytest.mark.parametrize("delay", [0.0002, 0.005, 0.05])
@pytest.mark.parametrize("streams", [1, 2, 4])
def test_it_fills_the_link_without_filling_its_queue(megabits, delay, streams):
    window, rate = Window(), megabits * 125_000
    send(window, rate, delay, seconds=3, streams=streams)
    used, queue = send(window, rate, delay, seconds=3, start=10, streams=streams)
    assert used > 0.95
    assert queue < 0.045 + 2 * delay
    assert min(rate / 500, BUCKET_BYTES) <= window.chunk_size <= rate / 50


def test_a_link_that_the_cpu_holds_to_half_a_gigabit_gets_large_chunks():
    window = Window()
    send(window, 60e6, 0.001, seconds=2)
    assert window.chunk_size >= 8 * SMALLEST_CHUNK


def test_chunks_shrink_when_the_link_slows_down():
    window = Window()
    send(window, 125e6, 0.001, seconds=2)
    assert window.chunk_size >= 16 * SMALLEST_CHUNK
    send(window, 2e6, 0.001, seconds=10, start=10)
    assert window.chunk_size == SMALLEST_CHUNK


def test_a_pause_between_pushes_is_not_taken_for_a_slow_link():
    steady, pausing = Window(), Window()
    send(steady, 125e6, 0.001, seconds=2)
    for push in range(40):
        send(pausing, 125e6, 0.001, seconds=0.05, start=10 * push)
    assert pausing.chunk_size == steady.chunk_size
    assert pausing.busy_seconds < 4


def test_a_server_that_does_not_answer_holds_up_no_other_stream():
    window = Window()
    while window.has_room("frozen"):
        window.sent("frozen", window.chunk_size, 0.0)
    assert send(window, 12.5e6, 0.001, seconds=2)[0] > 0.95
