"""Which of the ranks' files count: only those of a folder that has been stored whole."""

import random
import time

import pytest
import torch

from rainband.errors import LimitError
from rainband.job.captures import END, Captured, latest_in_all
from rainband.trainer.files.captures import Captures
from rainband.trainer.files.rank_folder import RankFolder
from rainband.v1.node_pb2 import Rank
from tests.support.waiting import wait_for


def test_the_latest_step_in_all_ranks_is_that_of_a_search():
    chance = random.Random(0)

    def ranges():
        starts = sorted(chance.sample(range(30), chance.randrange(8)))
        own = [(a, chance.randrange(a, b)) for a, b in zip(starts, [*starts[1:], 30], strict=False)]
        return chance.sample(own, len(own))

    for _ in range(2000):
        ranks = [ranges() for _ in range(chance.randint(1, 4))]
        steps = ({step for a, b in own for step in range(a, b + 1)} for own in ranks)
        assert latest_in_all(ranks) == max(set.intersection(*steps), default=0), ranks


class Coordinator:
    def __init__(self):
        self.has_no_room_for, self.taken = set(), []

    def put_returned(self, hidden, *_):
        captured = Captured.from_hidden(hidden)
        if captured.name in self.has_no_room_for and not captured.is_deletion:
            raise LimitError("no room")
        self.taken.append((captured.step, captured.name))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def remote():
    return Coordinator()


@pytest.fixture
def captures(folder, remote):
    return Captures(RankFolder(folder), remote, Rank(start=1))


def latest(captures):
    wait_for(lambda: not captures.state()[1], interval=0.001)
    return latest_in_all([captures.state()[0]])


def step(captures):
    captures.note_step(time.time_ns())
    captures.take(time.monotonic(), is_still=True)
    return latest(captures)


@pytest.mark.parametrize("remedy", ["room", "deletion"])
def test_no_step_counts_while_a_file_is_refused(folder, remote, captures, remedy):
    (folder / "old.txt").write_text("a snapshot")
    assert step(captures) == 1
    (folder / "old.txt").rename(folder / "new.txt")
    remote.has_no_room_for = {"new.txt"}
    assert [step(captures), step(captures)] == [1, 1]  # or else old.txt would go
    assert captures.refusal == "cannot store new.txt: no room"
    remote.has_no_room_for.clear() if remedy == "room" else (folder / "new.txt").unlink()
    assert (step(captures), captures.refusal, remote.taken[-1]) == (4, "", (4, "new.txt"))


@pytest.mark.parametrize("is_whole", [True, False])
def test_an_exit_on_sigterm_in_the_middle_of_a_snapshot_keeps_the_last(folder, captures, is_whole):
    step(captures)
    for name in ("model.pt", "optimizer.pt"):
        torch.save(torch.ones(3), folder / name)
    if not is_whole:
        (folder / "optimizer.pt").write_bytes((folder / "model.pt").read_bytes()[:200])
    captures.take_last(is_orderly=True, was_ended=True)
    assert latest(captures) == (END if is_whole else 1)
