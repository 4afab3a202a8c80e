"""The two ends of a lane, with the test as the wire between them."""

import random
import socket
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from rainband.rpc import lane
from rainband.rpc.address import Address
from rainband.rpc.channels import CHUNK_BYTES, MAX_MESSAGE_BYTES
from tests.support.proxy import SIZES, TAG_BYTES, flipped

FRAMES = [(b"message %d" % number, b"the data of %d" % number) for number in range(3)]
ALTERED = "a frame was altered on its way"


@contextmanager
def caller(offer):
    """Gives that end of a lane, and the socket that it talks to."""
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        dialled = pool.submit(lane.dial, Address(*listener.getsockname()), offer)
        with listener.accept()[0] as wire:
            greeting = lane.MARK + offer.ticket
            assert wire.recv(len(greeting), socket.MSG_WAITALL) == greeting
            wire.sendall(lane.MARK)
            yield dialled.result(), wire


@contextmanager
def server(offer):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as wire,
    ):
        yield lane.accept(listener.accept()[0], offer), wire


both_ways = pytest.mark.parametrize(
    ("sender", "reader"), [(caller, server), (server, caller)], ids=["up", "down"]
)
both_kinds = pytest.mark.parametrize("is_sealed", [False, True], ids=["plain", "sealed"])


def read(end):
    message, size = end.read_message()
    data = bytearray(size)
    if size:
        end.read_data(memoryview(data))
    return message, bytes(data)


def written(sender, offer, frames=FRAMES):
    """The bytes of each of these frames, which are small and of one size."""
    with sender(offer) as (end, wire), wire.makefile("rb") as file:
        for message, data in frames:
            end.send(message, memoryview(data))
        end.hang_up()
        raw = file.read()
    size = len(raw) // len(frames)
    return [raw[start : start + size] for start in range(0, len(raw), size)]


def opened(reader, offer, pieces):
    """The frames that it makes of these bytes, and why it then stops."""
    with reader(offer) as (end, wire):
        wire.sendall(b"".join(pieces))
        wire.shutdown(socket.SHUT_WR)
        frames = []
        try:
            while True:
                frames.append(read(end))
        except ConnectionError as error:
            return frames, str(error)


@both_kinds
def test_frames_of_every_size_arrive_both_ways_at_once(is_sealed):
    sizes = [0, 1, 15, 16, 17, 65_537, CHUNK_BYTES, 3]
    noise = random.Random(0).randbytes(2 * CHUNK_BYTES)
    frames = [(noise[:first], noise[first : first + second]) for first in sizes for second in sizes]
    frames.append((b"the largest", bytes(MAX_MESSAGE_BYTES - len(b"the largest"))))

    def send_all(end):
        for message, data in frames:
            end.send(message, memoryview(data))

    def mismatches(end):
        return [number for number, frame in enumerate(frames) if read(end) != frame]

    offer = lane.new_offer(is_sealed)
    with ThreadPoolExecutor(4) as pool, caller(offer) as (near, wire):
        ends = near, lane.accept(wire, offer)
        try:
            sends = [pool.submit(send_all, end) for end in ends]
            assert list(pool.map(mismatches, ends, timeout=60)) == [[], []]
            assert [send.result() for send in sends] == [None, None]
        finally:
            near.hang_up()


@both_ways
@both_kinds
def test_the_plaintext_is_on_the_wire_only_without_a_seal(sender, reader, is_sealed):
    pieces = written(sender, offer := lane.new_offer(is_sealed))
    assert {text in b"".join(pieces) for frame in FRAMES for text in frame} == {not is_sealed}
    assert opened(reader, offer, pieces) == (FRAMES, "the connection was lost")


def test_equal_plaintexts_are_never_sealed_alike():
    offer, text = lane.new_offer(is_sealed=True), bytes(32)
    pieces = [raw for end in (caller, server) for raw in written(end, offer, 3 * [(text, text)])]
    starts = SIZES.size + TAG_BYTES, SIZES.size + len(text) + 2 * TAG_BYTES
    assert len({raw[start : start + len(text)] for raw in pieces for start in starts}) == 12


def test_a_frame_with_any_one_bit_changed_does_not_open():
    first, second, third = written(caller, offer := lane.new_offer(is_sealed=True))
    for position in range(len(second)):
        for bit in range(8):
            pieces = first, flipped(second, position, 1 << bit), third
            frames, cause = opened(server, offer, pieces)
            assert frames == FRAMES[:1], (position, bit)
            assert cause == ALTERED


def test_a_message_does_not_open_without_the_data_that_it_came_with():
    first, *_ = written(caller, offer := lane.new_offer(is_sealed=True))
    size = len(FRAMES[0][0])
    pieces = SIZES.pack(size, 0), first[SIZES.size : SIZES.size + size + 2 * TAG_BYTES]
    assert opened(server, offer, pieces) == ([], ALTERED)


@both_ways
@pytest.mark.parametrize(
    ("order", "intact"),
    [([0, 0, 1], 1), ([0, 1, 0], 2), ([0, 2], 1), ([1, 2], 0), ([0, 2, 1], 1)],
    ids=["replayed at once", "replayed later", "dropped", "first dropped", "swapped"],
)
def test_a_frame_out_of_its_place_does_not_open(sender, reader, order, intact):
    pieces = written(sender, offer := lane.new_offer(is_sealed=True))
    assert opened(reader, offer, [pieces[n] for n in order]) == (FRAMES[:intact], ALTERED)


@pytest.mark.parametrize("end", [caller, server])
def test_a_frame_that_is_reflected_to_its_sender_does_not_open(end):
    offer = lane.new_offer(is_sealed=True)
    assert opened(end, offer, written(end, offer)) == ([], ALTERED)


@both_ways
def test_a_frame_of_another_lane_does_not_open(sender, reader):
    ours, theirs = (lane.new_offer(is_sealed=True) for _ in range(2))
    assert opened(reader, ours, written(sender, theirs)) == ([], ALTERED)


def test_no_two_offers_share_a_key_or_a_ticket():
    offers = [lane.new_offer(is_sealed=True) for _ in range(1000)]
    keys = {key for offer in offers for key in (offer.up_key, offer.down_key)}
    assert (len(keys), set(map(len, keys))) == (2000, {32})
    assert len({offer.ticket for offer in offers}) == 1000


@both_kinds
@pytest.mark.parametrize(
    "sizes", [(MAX_MESSAGE_BYTES + 1, 0), (0, MAX_MESSAGE_BYTES + 1), (MAX_MESSAGE_BYTES, 1)]
)
def test_an_oversized_frame_is_refused_before_memory_is_taken(is_sealed, sizes):
    tracemalloc.start()
    try:
        outcome = opened(server, lane.new_offer(is_sealed), [SIZES.pack(*sizes), bytes(TAG_BYTES)])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert outcome == ([], ALTERED if is_sealed else "a frame is too large")
    assert peak < MAX_MESSAGE_BYTES / 4
