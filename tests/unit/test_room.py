"""The coordinator measures its disk rarely while there is room, and each time once there is not."""

from types import SimpleNamespace
from unittest import mock

import pytest

from rainband.errors import LimitError
from rainband_coordinator.decide.cluster import Cluster
from rainband_coordinator.operate import room

GIGABYTE = 10**9


@pytest.fixture
def disk(monkeypatch, tmp_path):
    disk = SimpleNamespace(free=10 * GIGABYTE, now=1.0)
    disk.usage = mock.Mock(return_value=disk)
    monkeypatch.setattr(room, "shutil", SimpleNamespace(disk_usage=disk.usage))
    monkeypatch.setattr(room, "time", SimpleNamespace(monotonic=lambda: disk.now))
    disk.room = room.Room(SimpleNamespace(root=tmp_path), Cluster([], 0))
    return disk


def test_an_ample_disk_is_measured_once_a_second(disk):
    for _ in range(100):
        disk.room.check(1_000, 1_000)
    assert disk.usage.call_count == 1
    disk.free, disk.now = 0, disk.now + 1
    with pytest.raises(LimitError):
        disk.room.check(1_000, 1_000)


def test_one_who_fills_it_within_that_second_is_refused_in_time(disk):
    for held in range(1, 9):
        disk.room.check(GIGABYTE, held * GIGABYTE)
        disk.free -= GIGABYTE
    with pytest.raises(LimitError):
        disk.room.check(GIGABYTE, 9 * GIGABYTE)
