"""The time that the isotropic outer step takes for GPT-2 small, on one core of each server.

It is that of all the server's fragments, and so of one whole period. The exit status is 1 if a
server misses the target.

    python benchmarks/outer_step.py [--servers N]
"""

import argparse
import sys
import time

import torch
from shapes import Gpt

from rainband.job.blueprint import TensorSpec
from rainband.spec import Diloco
from rainband.tensors.cuts import as_matrix, holdings
from rainband.tensors.layout import Layout, Span
from rainband_ps.centre.rules.isotropic import isotropic_step

MOST_SECONDS = 2


def seconds_for(fragments: list[Span], layout: Layout) -> float:
    seconds = 0.0
    for piece in (piece for span in fragments for piece in span.pieces):
        change, velocity = torch.randn(piece.count), torch.randn(piece.count)
        _, columns = as_matrix(layout.tensors[piece.index].shape)
        started = time.perf_counter()
        isotropic_step(change, velocity, columns, rate=1.4, momentum=0.6)
        seconds += time.perf_counter() - started
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--servers", type=int, default=4)
    args = parser.parse_args()
    torch.set_num_threads(1)
    with torch.device("meta"):
        named = Gpt(small=False).named_parameters()
    layout = Layout(TensorSpec(name, "F32", tuple(each.shape)) for name, each in named)
    held = holdings(layout, Diloco(outer_step="isotropic"), args.servers)
    seconds = [seconds_for(holding.fragments, layout) for holding in held]
    listed = ", ".join(f"{each:.2f}" for each in seconds)
    print(f"The servers take {listed} s; the target is under {MOST_SECONDS}")
    return 0 if max(seconds) < MOST_SECONDS else 1


if __name__ == "__main__":
    sys.exit(main())
