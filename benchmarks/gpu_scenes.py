"""The scenes for GPUs, on random data. Workers share the GPUs that there are."""

from dataclasses import replace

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
    Gauge,
    Ours,
    Scene,
    compressed,
    unchanged,
)

_MODELS = {"gpt": "GPT-2", "resnet": "ResNet-50"}
_PERIOD = 30
_STRETCHES = 3
"""Starting a run takes longer than its steps, so there is one turn, which is timed in parts."""


def _beside(ours: Ours, name: str) -> Ours:
    label = f"{ours.label}, a server beside each"
    return Ours(name, label, ours.spec, layouts.FOUR_BESIDE_ON_TEN_GIGABIT_TLS)


def _replicas(mode: str) -> Ours:
    spec = {"mode": {"type": mode, "sync_freq": _PERIOD}, "compression": "int8"}
    return Ours(mode, f"{mode}, int8, every {_PERIOD} steps", spec)


INT8 = compressed("int8")
# Those with the same layout follow each other, and share a cluster.
_FOR_EACH_MODEL = {
    "alone": Scene(
        "one worker",
        "",
        OneHost(1),
        [Contest(ON_WORKERS, PLAIN_LOOP, 0.95)],
        warmup=10,
        steps=60,
    ),
    "fast": Scene(
        "10 Gbit/s links, TLS, 4 workers and 4 servers",
        "",
        layouts.FOUR_ON_TEN_GIGABIT_TLS,
        [
            Contest(SYNCHRONOUS, DDP, 1.25),
            Contest(_beside(SYNCHRONOUS, "beside"), DDP, 0.95),
            Contest(INT8, DDP_FP16, 2.0),
            Contest(_beside(INT8, "beside-int8"), DDP_FP16, 2.0),
            *(Contest(unchanged(ours), ours, 0.95, False) for ours in (SYNCHRONOUS, INT8)),
        ],
        warmup=7,
        steps=9,
    ),
    # Each stretch has one period's exchanges in its middle.
    "replicas": Scene(
        "10 Gbit/s links, TLS, servers apart: the time spent computing",
        "",
        layouts.FOUR_ON_TEN_GIGABIT_TLS,
        [Contest(_replicas(mode), NO_COMMUNICATION, 0.95) for mode in ("diloco", "elastic")],
        warmup=_PERIOD // 2,
        steps=_STRETCHES * _PERIOD,
        gauge=Gauge.COMPUTING,
    ),
    "codecs": Scene(
        "1 Gbit/s links, 4 workers and 4 servers apart",
        "",
        layouts.FOUR_ON_GIGABIT,
        [Contest(compressed(codec), INT8, 1.0) for codec in ("int4", "topk")],
        warmup=6,
        steps=6,
    ),
}

SCENES = {
    f"{short}-{name}": replace(
        scene, title=f"{model}, {scene.title}", model=model, repeats=1, stretches=_STRETCHES
    )
    for name, scene in _FOR_EACH_MODEL.items()
    for short, model in _MODELS.items()
}
