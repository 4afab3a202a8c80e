"""The scenes for two cores. Those with the same layout follow each other, and share a cluster.

What decides them:

- An all-reduce among four sends each gradient 1.5 times, and servers apart need it once. Servers
  beside the workers share their links, which makes it 1.5 times again.
- Between two workers an all-reduce sends each gradient once, and a way through servers twice. So
  on fast links, where the cores are the limit, Rainband has twice the bytes to copy.
- On one host, a server updates while both workers wait, where DDP hides part of its all-reduce
  behind the backward pass. Over gRPC, each byte is also copied several times and relayed.
- `averaging` averages the momentum too, in a third process. PeriodicModelAverager does not.
"""

from pathlib import Path

import layouts
from layouts import OneHost
from scene import (
    DDP,
    DDP_FP16,
    NO_COMMUNICATION,
    ON_WORKERS,
    PLAIN_LOOP,
    SYNCHRONOUS,
    Contest,
    Contestant,
    Gauge,
    Ours,
    Peer,
    Scene,
    compressed,
    unchanged,
)

RPC, AVERAGER = Peer("rpc", "torch RPC server"), Peer("averager", "PeriodicModelAverager")
TORCHFT = Peer("torchft", "torchft")
BARE, BARE_INT8 = Peer("bare", "a bare server"), Peer("bare-int8", "a bare server, int8")

DOWNPOUR = Ours("downpour", "downpour", {"mode": "downpour"})
ELASTIC = Ours("elastic", "elastic", {"mode": {"type": "elastic", "sync_freq": 8}})
AVERAGING = Ours("averaging", "averaging", {"mode": {"type": "averaging", "sync_freq": 8}})
GRPC = Ours("grpc", "synchronous, grpc", {"transport": "grpc"})
TLS = Ours("tls", "synchronous, TLS", layout=layouts.TWO_ON_TEN_GIGABIT_TLS)
ON_SERVERS = Ours(
    "on-servers",
    "optimizer on servers",
    {"mode": {"type": "synchronous", "optimizer_on": "servers"}},
)
GROUPS = Ours("groups", "two groups", {"workers": 2, "min_workers": 2, "processes_per_worker": 2})
MICRO_BATCHES = Ours("micro-batches", "two micro-batches", {"micro_batch_size": 4})
OWN_LOOP = Ours(
    "own-loop",
    "a loop's own backward pass",
    {"model": str(Path(__file__).resolve().with_name("sleeping_loop.py"))},
)


def _further(contestant: Contestant, against: Contestant, target: float | None = None) -> Contest:
    return Contest(contestant, against, target, is_headline=False)


def _unchanged(like: Ours, target: float | None = 0.95) -> Contest:
    return _further(unchanged(like), like, target)


def _one_host(model: str, warmup: int, steps: int, sync: float, downpour: float | None) -> Scene:
    contests = [
        Contest(SYNCHRONOUS, DDP, sync),
        *([_further(GRPC, DDP, 0.75)] if model == "L" else []),
        *([_further(ON_WORKERS, DDP)] if model != "C" else []),
        _further(unchanged(SYNCHRONOUS), DDP),
        _further(DOWNPOUR, RPC, downpour),
        _further(ELASTIC, AVERAGER, 1.0),
        _further(AVERAGING, AVERAGER, 1.0),
        _further(NO_COMMUNICATION, DDP),
    ]
    return Scene(f"{model}, one host", model, OneHost(2), contests, warmup, steps)


SCENES = {
    "alone": Scene(
        "MLP-67, one worker",
        "MLP-67",
        OneHost(1),
        [Contest(ON_WORKERS, PLAIN_LOOP, 0.95), _unchanged(ON_WORKERS)],
        warmup=8,
        steps=20,
    ),
    "S": _one_host("S", warmup=48, steps=352, sync=1.2, downpour=1.2),
    "C": _one_host("C", warmup=8, steps=24, sync=1.0, downpour=None),
    "L": _one_host("L", warmup=8, steps=16, sync=1.4, downpour=1.2),
    "straggler": Scene(
        "C, one worker 4× slower",
        "C",
        OneHost(2),
        [_further(SYNCHRONOUS, DDP, 1.5), _further(DOWNPOUR, DDP, 2.0), _further(RPC, DDP)],
        warmup=4,
        steps=14,
        straggler=True,
    ),
    "links": Scene(
        "L, 1 Gbit/s links",
        "L",
        layouts.TWO_ON_GIGABIT,
        [
            Contest(compressed("int8"), DDP_FP16, 1.0),
            _unchanged(compressed("int8")),
            _further(DDP_FP16, DDP),
        ],
        warmup=4,
        steps=10,
    ),
    "fast": Scene(
        "MLP-67, 10 Gbit/s links, 2 workers and 2 servers apart",
        "MLP-67",
        layouts.TWO_ON_TEN_GIGABIT,
        [Contest(SYNCHRONOUS, DDP, 0.75), Contest(TLS, DDP, 0.75), _unchanged(SYNCHRONOUS)],
        warmup=6,
        steps=10,
    ),
    "server": Scene(
        "MLP-107, 2 workers, TLS: the server's CPU",
        "MLP-107",
        layouts.TWO_UNSHAPED_TLS,
        [Contest(SYNCHRONOUS, BARE, 1.25), Contest(compressed("int8"), BARE_INT8, 1.25)],
        warmup=3,
        steps=7,
        gauge=Gauge.SERVER_CPU,
        repeats=3,
    ),
    # The links set the pace of these, so they vary little and need fewer steps and repeats.
    "beside": Scene(
        "M, 100 Mbit/s links, a server beside each of 4 workers",
        "M",
        layouts.FOUR_BESIDE,
        [Contest(SYNCHRONOUS, DDP, 0.97), _unchanged(SYNCHRONOUS)],
        warmup=3,
        steps=5,
        repeats=3,
        ddp_steps=3,
    ),
    "apart": Scene(
        "M, 100 Mbit/s links, 4 workers and 4 servers apart",
        "M",
        layouts.FOUR_APART,
        [
            Contest(SYNCHRONOUS, DDP, 1.35),
            Contest(compressed("bf16"), DDP_FP16, 1.25),
            Contest(compressed("int8"), DDP_FP16, 2.0),
            _unchanged(SYNCHRONOUS),
            _unchanged(compressed("int8")),
            _further(ON_SERVERS, DDP),
            _further(TORCHFT, DDP),
        ],
        warmup=3,
        steps=6,
        repeats=3,
        ddp_steps=3,
    ),
    "apart-straggler": Scene(
        "M, 100 Mbit/s links, servers apart, one worker 4× slower (computing is a sleep)",
        "M",
        layouts.FOUR_APART,
        [Contest(SYNCHRONOUS, DDP, 1.5)],
        warmup=3,
        steps=4,
        repeats=3,
        straggler=True,
        ddp_steps=1,
    ),
    "machines": Scene(
        "M, 100 Mbit/s links, 2 machines of 2 workers, 2 servers apart",
        "M",
        layouts.TWO_OF_TWO,
        [Contest(GROUPS, DDP, 1.0), _further(GROUPS, SYNCHRONOUS, 1.8), _unchanged(GROUPS)],
        warmup=3,
        steps=5,
        repeats=3,
        ddp_steps=3,
    ),
    "overlap": Scene(
        "12 layers, 100 Mbit/s links, servers apart: the transfer behind the backward pass",
        "sleeping",
        layouts.FOUR_APART,
        [Contest(each, None, 0.75) for each in (SYNCHRONOUS, MICRO_BATCHES, OWN_LOOP)],
        warmup=2,
        steps=3,
        gauge=Gauge.HIDDEN,
        repeats=3,
    ),
}
