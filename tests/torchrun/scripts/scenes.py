"""Short scenes of a torchrun script, most of which go wrong. The argument names one."""

import atexit
import datetime
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

rank, restarts = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)


def step():
    dist.barrier()
    optimizer.step()


def different_collectives():
    dist.all_reduce(torch.zeros(10)) if rank == 0 else dist.barrier()


def different_sizes():
    dist.all_reduce(torch.zeros(100_000 * (rank + 1)))


def one_ends_early():
    dist.barrier()
    if rank:
        dist.barrier()


def any_source():
    dist.recv(torch.zeros(1))


def bits_of_floats():
    dist.all_reduce(torch.zeros(1), dist.ReduceOp.BAND)


def store():
    dist.distributed_c10d._get_default_store().get("key")


def too_slow():
    group = dist.new_group(timeout=datetime.timedelta(seconds=0.5))
    signal.pause() if rank else dist.barrier(group)


def rank_1_raises():
    step()
    if rank == 0:
        Path("result.txt").write_text("hours of work")
    dist.barrier()
    if rank == 1:
        raise ValueError("no good")
    dist.barrier()


def fails_after_each_snapshot():
    first = int(Path("step.txt").read_text()) if Path("step.txt").exists() else 0
    for done in range(first + 1, 10):
        step()
        if done % 3 == 0 and rank == 0:
            Path("step.txt").write_text(str(done))
        if done == first + 4:
            dist.barrier()
            raise RuntimeError("it happens")


def dies_in_a_snapshot():
    if restarts:
        print("found", *(Path(name).read_text() for name in ("a.txt", "b.txt")))
        return
    for text in ("old", "new"):
        step()
        if rank == 0:
            Path("a.txt").write_text(text)
        dist.barrier()
        if rank == 1:
            if text == "new":
                os.kill(os.getpid(), signal.SIGKILL)
            Path("b.txt").write_text(text)
    dist.barrier()


def writes_files():
    Path("old").mkdir()
    for name in ("same.txt", f"rank{rank}.txt", f"old/rank{rank}.txt"):
        Path(name).write_text(f"from {rank}")
    torch.save(torch.ones(3), "model.pt")
    step()
    if rank == 0:
        shutil.rmtree("old")
        Path("model.pt").write_bytes(Path("model.pt").read_bytes()[:200])
    else:
        Path("same.txt").write_text("later, from 1")


def saves_when_told():
    def save(*_):
        Path("saved.txt").write_text("on SIGTERM")
        sys.exit(143)

    if Path("saved.txt").exists():
        print("found", Path("saved.txt").read_text())
        return
    if rank == 0:
        signal.signal(signal.SIGTERM, save)
    step()
    step()
    while True:
        time.sleep(0.01)


def saves_slowly():
    """Rank 1 is gone at once."""

    def save(*_):
        time.sleep(6)
        Path("saved.txt").write_text("at last")
        sys.exit(143)

    if rank == 0:
        signal.signal(signal.SIGTERM, save)
    step()
    while True:
        time.sleep(0.01)


def waits_with_a_handler():
    signal.signal(signal.SIGTERM, lambda *_: None)
    step()
    if rank == 1 and not restarts:
        os._exit(3)
    dist.barrier()


def broadcasts_when_told():
    """As Lightning does, wherever the signal finds it."""
    signal.signal(signal.SIGTERM, lambda *_: dist.broadcast(torch.ones(1), 0))
    step()
    while not rank:
        time.sleep(0.01)
    dist.barrier()


def writes_too_much():
    step()
    if rank == 1:
        with Path("huge.bin").open("wb") as file:
            file.truncate(51 * 10**9)  # it takes no room
        os.utime("huge.bin", (0, time.time() + 60))  # so that it is not read for being so new
    Path("result.txt").write_text("kept")


def send_against_all_reduce():
    dist.send(torch.zeros(1), 1) if rank == 0 else dist.all_reduce(torch.zeros(1))


def ends_oddly():
    """With no optimizer."""
    if rank == 0:
        atexit.register(lambda: Path("at_exit.txt").write_text("kept"))
        atexit.register(dist.barrier)
    else:
        dist.barrier()
        Path("abrupt.txt").write_text("kept")
        os._exit(0)


def downloads():
    Path("data").mkdir()
    Path("data/large.bin").write_bytes(bytes(11 * 10**6))
    step()
    Path("result.txt").write_text("small")


def trains_alone():
    dist.destroy_process_group()
    optimizer.step()


dist.init_process_group("gloo")
globals()[sys.argv[1]]()
