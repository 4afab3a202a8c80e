"""Plays a scene: its contestants take turns, and each contest gives ratios."""

import statistics
import sys
import tempfile
import time
from collections import defaultdict

import gauges
import plots
import workload
from layouts import OneHost
from scene import DDP, NO_COMMUNICATION, Contest, Contestant, Gauge, Peer, Scene
from stage import Stages

Figures = dict[Contestant, list[float]]


def play(scene: Scene, params: dict, stages: Stages) -> list[plots.Bar]:
    stages.keep_only({scene.layout_of(each) for each in scene.contestants})
    params = params | {"model": scene.model}
    if scene.straggler:
        params |= _straggling(scene, params, stages)
    figures: Figures = defaultdict(list)
    for repeat in range(scene.repeats):
        # The order alternates, so that a drift in the machine's speed favours nobody.
        for contestant in scene.contestants[:: -1 if repeat % 2 else 1]:
            figures[contestant] += _take_turn(scene, contestant, params, stages)
    return [_compare(scene, contest, figures) for contest in scene.contests]


def _take_turn(scene: Scene, contestant: Contestant, params: dict, stages: Stages) -> list[float]:
    method, stage = gauges.METHODS[scene.gauge], stages[scene.layout_of(contestant)]
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        turn = gauges.Turn(scene, contestant, stage, params | {"scratch": scratch})
        figures = method.measure(turn)
    figure, seconds = method.show(statistics.median(figures)), time.monotonic() - began
    print(f"{scene.title}: {contestant.label}: {figure} ({seconds:.0f} s)", file=sys.stderr)
    return figures


def _straggling(scene: Scene, params: dict, stages: Stages) -> dict[str, float]:
    """The params that make one worker four times slower."""

    def step_seconds(peer: Peer, tries: int) -> float:
        """The best, since a slow one would lengthen the delay and flatter us."""
        speed = max(max(_take_turn(scene, peer, params, stages)) for _ in range(tries))
        return scene.layout.workers * workload.recipe(params).batch_size / speed

    if isinstance(scene.layout, OneHost):
        return {"delay": 3 * step_seconds(NO_COMMUNICATION, tries=3)}
    # A sleep as long as DDP's step without one is half of its step with one.
    sleep = step_seconds(DDP, tries=2)
    print(f"{scene.title}: a batch takes {sleep:.2f} s", file=sys.stderr)
    return {"sleep": sleep, "delay": 3 * sleep}


def _compare(scene: Scene, contest: Contest, figures: Figures) -> plots.Bar:
    show, ours, against = gauges.METHODS[scene.gauge].show, contest.contestant, contest.against
    own = figures[ours]
    other = figures[against] if against else [1.0] * len(own)
    return plots.Bar(
        ours.label,
        against.label if against else "the whole transfer",
        [a / b for a, b in zip(own, other, strict=True)],
        (show(statistics.median(own)), show(statistics.median(other)) if against else ""),
        contest.target,
        is_peer=isinstance(ours, Peer),
        is_cost=scene.gauge is Gauge.SERVER_CPU,
    )
