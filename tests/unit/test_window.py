"""A stream's window, against a link of known rate and delay."""

from collections import deque

import pytest

from rainband.rpc.channels import CHUNK_BYTES
from rainband_worker.link.window import SMALLEST_CHUNK, Window


def send(window, rate, delay, seconds, start=0.0):
    """Keeps the window full. Gives the share of the rate that it used, and its longest queue."""
    receipts, now, free_at, carried, queue = deque(), start, start, 0, 0.0
    while receipts or now < start + seconds:
        while window.has_room and now < start + seconds:
            window.sent(window.chunk_size, now)
            free_at = max(free_at, now) + window.chunk_size / rate
            receipts.append(free_at + delay)
            queue = max(queue, free_at - now)
        now = receipts.popleft()
        carried += window.answered(now)
    return carried / (now - start) / rate, queue


@pytest.mark.parametrize("megabits", [100, 1000, 10_000])
@pytest.mark.parametrize("delay", [0.0002, 0.005, 0.05])
def test_it_fills_the_link_without_filling_its_queue(megabits, delay):
    window, rate = Window(), megabits * 125_000
    send(window, rate, delay, seconds=5)
    used, queue = send(window, rate, delay, seconds=5, start=10)
    assert used > 0.95
    assert queue < 0.035 + 2 * delay
    assert min(rate / 250, CHUNK_BYTES) <= window.chunk_size <= rate / 100


def test_a_stream_that_the_cpu_holds_to_a_third_of_a_gigabit_gets_the_largest_chunks():
    window = Window()
    send(window, 45e6, 0.001, seconds=2)
    assert window.chunk_size == CHUNK_BYTES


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
