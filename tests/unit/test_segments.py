import os
from pathlib import Path

import pytest

from rainband.tensors.shared_memory import Segment, open_segment
from rainband.v1.shard_pb2 import Segment as Offer


def test_a_server_sees_the_segment_until_it_is_renewed():
    segment = Segment(4096)
    old_offer, theirs = segment.offer, open_segment(segment.offer, 4096)
    theirs[:2] = b"hi"
    assert segment.memory[:2] == b"hi"
    segment.renew()
    theirs[:4] = b"late"
    assert segment.memory[:4] == bytes(4)
    assert open_segment(old_offer, 4096) is None
    open_segment(segment.offer, 4096)[:3] = b"new"
    assert segment.memory[:3] == b"new"


def test_it_is_private_and_cannot_shrink_under_a_server():
    segment = Segment(4096)
    assert Path(f"/proc/self/fd/{segment.offer.descriptor}").stat().st_mode & 0o777 == 0o600
    with pytest.raises(PermissionError):
        os.ftruncate(segment.offer.descriptor, 0)


def test_one_that_is_too_small_is_declined():
    segment = Segment(4096)
    assert open_segment(segment.offer, 8192) is None


def test_an_offer_from_another_host_cannot_open_some_other_file(tmp_path):
    name = Segment(4096).offer.name
    with (tmp_path / name).open("w+b") as file:
        file.truncate(4096)
        offer = Offer(name=name, pid=os.getpid(), descriptor=file.fileno())
        assert open_segment(offer, 4096) is None
