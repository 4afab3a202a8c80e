"""Each Triton kernel beside eager PyTorch, `torch.compile` and a plain device copy.

Bandwidth counts the bytes that a kernel must read and write. The exit status is 1 if a target is
missed, or if there is no GPU.

    python benchmarks/gpu_kernels.py [--millions 100] [--repeats 20]

With TRITON_INTERPRET=1 and a small size it runs on the CPU, which checks the script and no more.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from rainband.tensors.chunks import BUCKET_BYTES
from rainband.tensors.codecs import Bf16, Int4, Int8, TopK
from rainband.trainer.device.device import STAGED_BUCKET_BYTES
from rainband.trainer.device.kernels.choice import Change, Kernels, Momentum, is_interpreted

SHARE_OF_COPY = 0.8
TOPK_SPAN = BUCKET_BYTES // 4


@dataclass(frozen=True)
class Case:
    name: str
    bytes_per_value: float
    call: Callable[[Kernels], object]
    over_eager: float | None = None
    of_copy: float = SHARE_OF_COPY
    compiles: bool = True


def cases(count: int, device: str) -> list[Case]:
    x, centre, out, residual, velocity = (torch.randn(count, device=device) for _ in range(5))
    bf16, int8, int4, topk = Bf16(), Int8(), Int4(), TopK(0.01)
    halves, levels, level = bf16.encode(x), int8.encode(x), 1 + 4 / 256
    nibbles, nibble = int4.encode(x), 1 / 2 + 4 / 256
    elastic, momentum = Change(centre, 0.25, moves=True), Momentum(velocity, centre, 0.9, 0.0)
    size = STAGED_BUCKET_BYTES // x.element_size()
    buckets = list(zip(x.split(size), residual.split(size), strict=True))

    def in_buckets(kernels: Kernels) -> object:
        return [kernels.encode(int8, *bucket) for bucket in buckets]

    def selecting(kernels: Kernels) -> object:
        spans = zip(x.split(TOPK_SPAN), residual.split(TOPK_SPAN), strict=True)
        return [kernels.encode(topk, *span) for span in spans]

    return [
        Case("elastic exchange", 16, lambda k: k.change(x, elastic, out), 2),
        Case(
            "elastic exchange, int8", 20 + level, lambda k: k.encode(int8, x, residual, elastic), 2
        ),
        Case("replica's change", 12, lambda k: k.change(x, Change(centre), out)),
        Case("accumulation with momentum", 20, lambda k: k.accumulate(x, out, True, momentum)),
        Case("bf16 with feedback", 14, lambda k: k.encode(bf16, x, residual)),
        Case("int8 with feedback", 12 + level, lambda k: k.encode(int8, x, residual), 2),
        Case(
            f"int8 with feedback, a launch for each {STAGED_BUCKET_BYTES >> 20} MiB as in a push",
            12 + level,
            in_buckets,
            of_copy=0.5,
            compiles=False,  # it would fuse the buckets, which a push cannot
        ),
        Case("int4 with feedback", 12 + nibble, lambda k: k.encode(int4, x, residual), 2),
        # PyTorch does the selecting, so this has no target.
        Case("topk at 1% with feedback, by bucket", 12, selecting, of_copy=0, compiles=False),
        Case("decoding bf16", 10, lambda k: k.decode(bf16, halves, out, True)),
        Case("decoding int8", 8 + level, lambda k: k.decode(int8, levels, out, True)),
        Case("decoding int4", 8 + nibble, lambda k: k.decode(int4, nibbles, out, True)),
        Case("squared norm", 4, lambda k: k.squared_norm(x)),
    ]


def seconds(calls: list[Callable[[], object]], repeats: int, device: str) -> list[float]:
    """The median for each call. They take turns, in bursts that hide the cost of a launch."""
    wait, burst = (torch.cuda.synchronize, 10) if device == "cuda" else (lambda: None, 1)
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(repeats + 1):
        for call, own in zip(calls, samples, strict=True):
            wait()
            started = time.perf_counter()
            for _ in range(burst):
                call()
            wait()
            own.append((time.perf_counter() - started) / burst)
    return [statistics.median(own[1:]) for own in samples]  # the first round compiles


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--millions", type=float, default=100)
    parser.add_argument("--repeats", type=int, default=20)
    args = parser.parse_args()
    device = "cpu" if is_interpreted() else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("There is no GPU that PyTorch can use, so nothing was measured.")
    from rainband.trainer.device.kernels.fused import FusedKernels

    count, fused, eager = int(args.millions * 1e6), FusedKernels(), Kernels()
    source, target = (torch.zeros(count, device=device) for _ in range(2))
    print(torch.cuda.get_device_name() if device == "cuda" else "Triton's interpreter")
    print("\n| kernel | ms | GB/s | of a copy | over eager | over torch.compile | targets |")
    print("| --- " * 7 + "|")
    all_met = True
    for case in cases(count, device):
        backend = "inductor" if device == "cuda" else "eager"
        compiled = torch.compile(case.call, backend=backend) if case.compiles else lambda _: None
        calls = [partial(case.call, fused), partial(case.call, eager), partial(compiled, eager)]
        own, plain, inductor, copy = seconds(
            [*calls, partial(target.copy_, source)], args.repeats, device
        )
        share = case.bytes_per_value / own / (8 / copy)
        met = share >= case.of_copy and plain / own >= (case.over_eager or 0)
        all_met &= met
        over_compiled = f"{inductor / own:.2f}×" if case.compiles else ""
        print(
            f"| {case.name} | {own * 1e3:.3f} | {case.bytes_per_value * count / own / 1e9:,.0f} "
            f"| {share:.0%} | {plain / own:.2f}× | {over_compiled} "
            f"| {'met' if met else '**missed**'} |"
        )
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
