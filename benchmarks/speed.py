"""Rainband's throughput beside its peers: on one host, with a straggler, and on slow links.

Within a scene all contestants take turns, once for each repeat. A ratio is taken within each
repeat, and the tables give medians and ranges. The exit status is 1 if a target is missed.

    python benchmarks/speed.py [--repeats N] [--steps N] [--only NAME] [--plots DIR] [SCENE ...]
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import contestant
import layouts
import links
import peers
import plots
import torchft_peer
import workload

PEERS = {
    "limit": "no communication",
    "ddp": "DDP",
    "ddp-fp16": "DDP, fp16 hook",
    "torchft": "torchft",
    "rpc": "torch RPC server",
    "averager": "PeriodicModelAverager",
}
EVERY_8 = {"sync_freq": 8}
SPECS = {
    "synchronous": {},
    "downpour": {"mode": "downpour"},
    "elastic": {"mode": {"type": "elastic", **EVERY_8}},
    "averaging": {"mode": {"type": "averaging", **EVERY_8}},
    "synchronous, grpc": {"transport": "grpc"},
    "synchronous, int8": {"compression": "int8"},
    "synchronous, bf16": {"compression": "bf16"},
    "optimizer on workers": {"mode": {"type": "synchronous", "optimizer_on": "workers"}},
    "optimizer on servers": {"mode": {"type": "synchronous", "optimizer_on": "servers"}},
}


@dataclass(frozen=True)
class Scene:
    title: str
    model: str
    steps: int
    warmup: int
    contests: list[tuple[str, str, float | None]]
    """Rainband's spec or a peer, the peer that it is held against, and the target ratio."""
    straggler: bool = False
    """One worker computes four times as slowly as the others."""
    layout: layouts.Layout | None = None
    """None is one host."""
    repeats: int = 5


def one_host(model: str, steps: int, warmup: int, sync: float, downpour: float | None) -> Scene:
    contests = [
        ("synchronous", "ddp", sync),
        *([("synchronous, grpc", "ddp", 0.75)] if model == "L" else []),
        *([("optimizer on workers", "ddp", None)] if model != "C" else []),
        ("downpour", "rpc", downpour),
        ("elastic", "averager", 1.0),
        ("averaging", "averager", 1.0),
        ("limit", "ddp", None),
    ]
    return Scene(f"{model}, one host", model, steps, warmup, contests)


SCENES = {
    "S": one_host("S", 400, 48, sync=1.2, downpour=1.2),
    "C": one_host("C", 32, 8, sync=1.0, downpour=None),
    "L": one_host("L", 24, 8, sync=1.4, downpour=1.2),
    "straggler": Scene(
        "C, one worker 4× slower",
        *("C", 18, 4),
        [("synchronous", "ddp", 1.5), ("downpour", "ddp", 2.0), ("rpc", "ddp", None)],
        straggler=True,
    ),
    "links": Scene(
        "L, 1 Gbit/s links",
        *("L", 14, 4),
        [("synchronous, int8", "ddp-fp16", 1.0), ("ddp-fp16", "ddp", None)],
        layout=layouts.TWO_ON_GIGABIT,
    ),
    # The links set the pace of these, so they vary little and need fewer repeats.
    "beside": Scene(
        "M, 100 Mbit/s links, a server beside each of 4 workers",
        *("M", 14, 4),
        [("synchronous", "ddp", 0.97)],
        layout=layouts.FOUR_BESIDE,
        repeats=3,
    ),
    "apart": Scene(
        "M, 100 Mbit/s links, 4 workers and 4 servers apart",
        *("M", 14, 4),
        [
            ("synchronous", "ddp", 1.35),
            ("synchronous, bf16", "ddp-fp16", 1.25),
            ("synchronous, int8", "ddp-fp16", 2.0),
            ("optimizer on servers", "ddp", None),
            ("torchft", "ddp", None),
        ],
        layout=layouts.FOUR_APART,
        repeats=3,
    ),
    "apart-straggler": Scene(
        "M, 100 Mbit/s links, servers apart, one worker 4× slower (computing is a sleep)",
        *("M", 12, 4),
        [("synchronous", "ddp", 1.5)],
        straggler=True,
        layout=layouts.FOUR_APART,
        repeats=3,
    ),
}


def play(scene: Scene, only: list[str], data: str) -> dict[str, list[float]]:
    """Each contestant's samples a second, by repeat."""
    contests = [contest for contest in scene.contests if not only or contest[0] in only]
    names = list(dict.fromkeys(name for contest in contests for name in contest[:2]))
    if "torchft" in names and not torchft_peer.available():
        print(torchft_peer.MISSING, file=sys.stderr)
        names.remove("torchft")
    if not names:
        return {}
    params: dict = {"model": scene.model, "data": data}
    speeds = defaultdict(list)
    with ExitStack() as stack:
        places = stack.enter_context(scene.layout.build()) if scene.layout else None
        hosts = places.workers if places else ()
        cluster = stack.enter_context(
            contestant.on_hosts(places) if places else contestant.one_host()
        )

        def measure(name: str) -> float:
            with tempfile.TemporaryDirectory() as scratch:
                own = params | {"scratch": scratch}
                if name in SPECS:
                    return cluster.speed(own, scene.steps, scene.warmup, SPECS[name])
                job = peers.Job(name, own, scene.steps, scene.warmup, hosts)
                return torchft_peer.run(job, places) if name == "torchft" else peers.run(job)

        def step_seconds(peer: str, tries: int) -> float:
            """The best, since a slow one would lengthen the delay and flatter us."""
            speed = max(measure(peer) for _ in range(tries))
            return cluster.workers * workload.recipe(params).batch_size / speed

        if scene.straggler and places:
            # A sleep as long as DDP's step without one is half of its step with one.
            params["sleep"] = step_seconds("ddp", tries=2)
            params["delay"] = 3 * params["sleep"]
            print(f"{scene.title}: a batch takes {params['sleep']:.2f} s", file=sys.stderr)
        elif scene.straggler:
            params["delay"] = 3 * step_seconds("limit", tries=3)
        for repeat in range(scene.repeats):
            for name in names[:: -1 if repeat % 2 else 1]:
                speeds[name].append(measure(name))
                print(f"{scene.title}: {name} {speeds[name][-1]:,.1f}/s", file=sys.stderr)
    return speeds


def compare(scene: Scene, speeds: dict[str, list[float]]) -> list[plots.Bar]:
    bars = []
    for name, peer, target in scene.contests:
        if name in speeds and peer in speeds:
            sides = PEERS.get(name, name), PEERS[peer], speeds[name], speeds[peer]
            bars.append(plots.Bar.compare(*sides, target, is_peer=name in PEERS))
    return bars


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("scenes", nargs="*", metavar="SCENE", help=f"of {', '.join(SCENES)}")
    parser.add_argument("--repeats", type=int, help="in place of each scene's own 3 or 5")
    parser.add_argument("--steps", type=int, help="how many to time after the warm-up")
    parser.add_argument("--only", action="append", default=[], choices=[*SPECS, *PEERS])
    parser.add_argument("--plots", type=Path, metavar="DIR", help="draw the ratios there")
    args = parser.parse_args()
    if unknown := set(args.scenes) - set(SCENES):
        parser.error(f"there is no scene {unknown.pop()!r}")

    results = {}
    with tempfile.TemporaryDirectory() as folder:
        data = contestant.prepare_data(Path(folder))
        for scene in (SCENES[name] for name in args.scenes or SCENES):
            steps = scene.warmup + args.steps if args.steps else scene.steps
            scene = replace(scene, steps=steps, repeats=args.repeats or scene.repeats)
            if scene.layout and not links.available():
                print(f"left out {scene.title}: it needs root, ip and tc", file=sys.stderr)
            else:
                results[scene.title] = compare(scene, play(scene, args.only, data))

    print(plots.HEADER)
    for title, bars in results.items():
        for bar in bars:
            print(bar.row(title))
    if args.plots:
        plots.draw(results, args.plots / "speed.svg")
    return 0 if all(bar.is_met for bars in results.values() for bar in bars) else 1


if __name__ == "__main__":
    sys.exit(main())
