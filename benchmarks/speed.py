"""Rainband beside its peers: alone, on one host, with a straggler, and on slow and fast links.

Within a scene all contestants take turns, once for each repeat. A ratio is taken within each
repeat, and the table gives medians and ranges. The exit status is 1 if a target is missed.
Scenes with links need root, and Debian's `iproute2`.

    python benchmarks/speed.py --list
    python benchmarks/speed.py --headline --repeats 3
    python benchmarks/speed.py apart --only int8 --repeats 1
    python benchmarks/speed.py --gpu gpt-fast --only beside
"""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import contestant
import cpu_scenes
import gpu_scenes
import links
import plots
import torch
import torchft_peer
import turns
from layouts import Layout
from scene import Gauge, Scene
from stage import Options, Stages


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="SCENE", help="default: all")
    add("--gpu", action="store_true", help="the scenes for GPUs")
    add("--rehearse", action="store_true", help="those, on the CPU with toys and without targets")
    add("--list", action="store_true", help="show the scenes and their contestants; run nothing")
    add("--only", action="append", default=[], metavar="NAME", help="that contestant and its peer")
    add("--headline", action="store_true", help="only the main contests")
    add("--repeats", type=positive, help="in place of each scene's own")
    add("--steps", type=positive, help="how many to time after the warm-up")
    add("--transport", default=contestant.TRANSPORT, help="between hosts; default: %(default)s")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="for Rainband's runs")
    add("--plots", type=Path, metavar="DIR", help="draw the ratios of speeds there")
    args = parser.parse_args()
    scenes = gpu_scenes.SCENES if args.gpu or args.rehearse else cpu_scenes.SCENES
    if unknown := set(args.names) - set(scenes):
        parser.error(f"there is no scene {unknown.pop()!r}; --list shows them")
    chosen = {name: narrow(scenes[name], args) for name in args.names or scenes}
    args.scenes = {name: scene for name, scene in chosen.items() if scene.contests}
    known = {each.contestant.name for scene in args.scenes.values() for each in scene.contests}
    if unknown := set(args.only) - known:
        parser.error(f"these scenes have no contestant {unknown.pop()!r}; --list shows them")
    return args


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def narrow(scene: Scene, args: argparse.Namespace) -> Scene:
    """As the command line asks for it."""
    contests = [
        replace(each, target=None) if args.rehearse else each
        for each in scene.contests
        if (each.is_headline or not args.headline)
        and (each.contestant.name in args.only or not args.only)
    ]
    if args.steps:
        stretches = min(scene.stretches, args.steps)
        scene = replace(scene, steps=args.steps, stretches=stretches, ddp_steps=None)
    return replace(scene, contests=contests, repeats=args.repeats or scene.repeats)


def playable(scene: Scene) -> Scene:
    """Without what this machine lacks the means for."""
    if isinstance(scene.layout, Layout) and not links.available():
        print(f"left out {scene.title}: it needs root, ip and tc", file=sys.stderr)
        return replace(scene, contests=[])
    if cpu_scenes.TORCHFT in scene.contestants and not torchft_peer.available():
        print(torchft_peer.MISSING, file=sys.stderr)
        others = [each for each in scene.contests if each.contestant != cpu_scenes.TORCHFT]
        return replace(scene, contests=others)
    return scene


def count_gpus(args: argparse.Namespace) -> int:
    """Those that the scenes are to use."""
    if args.rehearse or not args.gpu:
        return 0
    if not torch.cuda.is_available():
        sys.exit("There is no GPU that PyTorch can use; --rehearse plays these scenes on the CPU.")
    print(f"{torch.cuda.device_count()} × {torch.cuda.get_device_name()}\n")
    return torch.cuda.device_count()


def main() -> int:
    args = parse()
    if args.list:
        for name, scene in args.scenes.items():
            print(f"{name}: {scene.title}\n   ", *(c.contestant.name for c in scene.contests))
        return 0

    scenes = [scene for scene in map(playable, args.scenes.values()) if scene.contests]
    results: list[tuple[Scene, list[plots.Bar]]] = []
    options = Options(args.transport, count_gpus(args), args.set)
    try:
        with tempfile.TemporaryDirectory() as folder, Stages(options) as stages:
            if args.gpu or args.rehearse:
                params = {"gpu": bool(options.gpus), "small": args.rehearse}
            else:
                params = {"data": contestant.prepare_data(Path(folder))}
            for scene in scenes:
                results.append((scene, turns.play(scene, params, stages)))
    finally:  # a failure in one scene does not cost the figures of those before it
        rows = [bar.row(scene.title) for scene, bars in results for bar in bars]
        print(plots.HEADER, *rows, sep="\n")
    speeds = {scene.title: bars for scene, bars in results if scene.gauge is Gauge.SPEED}
    if args.plots and speeds:
        plots.draw(speeds, args.plots / "speed.svg")
    return 0 if all(bar.is_met for _, bars in results for bar in bars) else 1


if __name__ == "__main__":
    sys.exit(main())
